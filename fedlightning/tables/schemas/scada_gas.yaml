# The gas pipeline of SCADA2014 (Morris and Gao 2014). Its `time` is an interval, and stays.
wants: >-
  SCADA2014's gas_final.arff, or its sample 10_gas_final.arff, published at
  https://sites.google.com/a/uah.edu/tommy-morris-uah/ics-data-sets
label: result
classes: {Normal: 0, NMRI: 1, CMRI: 2, MSCI: 3, MPCI: 4, MFCI: 5, DoS: 6, Recon: 7}
