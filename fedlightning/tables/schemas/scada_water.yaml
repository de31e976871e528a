# The water storage tank of SCADA2014 (Morris and Gao 2014).
extends: scada_gas
wants: >-
  SCADA2014's water_final.arff, or its sample 10_water_final.arff, published at
  https://sites.google.com/a/uah.edu/tommy-morris-uah/ics-data-sets
