# The flow tables of CICDDoS2019 (Sharafaldin et al. 2019), as CSV or Parquet. Its two days name the attacks differently.
wants: >-
  CICDDoS2019's CSV files, or their Parquet release, published at https://www.unb.ca/cic/datasets/ddos-2019.html
label: Label
classes:
  Benign: []
  DNS: [DrDoS_DNS]
  LDAP: [DrDoS_LDAP]
  MSSQL: [DrDoS_MSSQL]
  NetBIOS: [DrDoS_NetBIOS]
  NTP: [DrDoS_NTP]
  Portmap: []
  SNMP: [DrDoS_SNMP]
  SSDP: [DrDoS_SSDP]
  Syn: []
  TFTP: []
  UDP: [DrDoS_UDP]
  UDPLag: [UDP-lag]
  WebDDoS: []
drop:
  "Unnamed: 0": a row number
  Flow ID: holds the addresses and ports
  Source IP: an address; one host sent all attacks
  Destination IP: an address; each day had one victim
  Source Port: a port, which gives the attack away
  Destination Port: a port, which gives the attack away
  Timestamp: each attack ran at its own time
  Inbound: follows from the addresses
  SimillarHTTP: a URL, and absent from the Parquet release
  Fwd Header Length.1: repeats Fwd Header Length
categorical: [Protocol]
rename:  # the Parquet release's names
  Fwd Packets Length Total: Total Length of Fwd Packets
  Bwd Packets Length Total: Total Length of Bwd Packets
  Packet Length Min: Min Packet Length
  Packet Length Max: Max Packet Length
  Avg Packet Size: Average Packet Size
  Init Fwd Win Bytes: Init_Win_bytes_forward
  Init Bwd Win Bytes: Init_Win_bytes_backward
  Fwd Act Data Packets: act_data_pkt_fwd
  Fwd Seg Size Min: min_seg_size_forward
