# The CSV releases of Edge-IIoTset (Ferrag et al. 2022), without the columns that its authors drop.
wants: >-
  Edge-IIoTset's ML-EdgeIIoT-dataset.csv or DNN-EdgeIIoT-dataset.csv, published at
  https://www.kaggle.com/datasets/mohamedamineferrag/edgeiiotset-cyber-security-dataset-of-iot-iiot
label: Attack_type
classes:
  Normal: []
  Backdoor: []
  DDoS_HTTP: []
  DDoS_ICMP: []
  DDoS_TCP: []
  DDoS_UDP: []
  Fingerprinting: [OS_Fingerprinting]
  MITM: []
  Password: []
  Port_Scanning: []
  Ransomware: []
  SQL_injection: []
  Uploading: []
  Vulnerability_scanner: []
  XSS: []
drop:
  Attack_label: the binary form of the class
  frame.time: each attack ran at its own time
  icmp.transmit_timestamp: each attack ran at its own time
  ip.src_host: an address
  ip.dst_host: an address
  arp.src.proto_ipv4: an address
  arp.dst.proto_ipv4: an address
  tcp.srcport: a port, which names the testbed's services
  tcp.dstport: a port, which names the testbed's services
  udp.port: a port, which names the testbed's services
  tcp.options: raw bytes
  tcp.payload: raw bytes
  http.file_data: a payload
  mqtt.msg: a payload
  http.request.full_uri: a URI, which names the testbed's hosts
  http.request.uri.query: part of a URI
keep: [mbtcp.trans_id, mbtcp.unit_id]  # Modbus header fields
