# The network table of ToN-IoT (Moustafa 2021). Ports are kept; to leave them out, drop src_port and dst_port.
wants: >-
  ToN-IoT's train_test_network.csv, published at https://research.unsw.edu.au/projects/toniot-datasets
label: type
classes: [normal, backdoor, ddos, dos, injection, mitm, password, ransomware, scanning, xss]
drop:
  label: the binary form of the class
  ts: each attack ran at its own time
  src_ip: an address, which names the testbed's attackers
  dst_ip: an address, which names the testbed's victims
  dns_query: host names, with a victim's address among the most frequent
