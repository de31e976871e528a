clients:
  pumps: [{files: pumps.pcap.xz, label: benign}, {files: flood.pcap.xz, label: syn}]
  valves: [{files: valves.pcap.xz, label: benign}]
