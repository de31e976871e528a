# KDD Cup 99 (Stolfo et al.). The second line of an attack class names the attacks of the test file alone.
wants: >-
  KDD Cup 99's kddcup.data_10_percent.gz (its official test file is corrected.gz), published at
  https://kdd.ics.uci.edu/databases/kddcup99/kddcup99.html
label: label
columns: [
  duration, protocol_type, service, flag, src_bytes, dst_bytes, land, wrong_fragment, urgent, hot, num_failed_logins,
  logged_in, num_compromised, root_shell, su_attempted, num_root, num_file_creations, num_shells, num_access_files,
  num_outbound_cmds, is_host_login, is_guest_login, count, srv_count, serror_rate, srv_serror_rate, rerror_rate,
  srv_rerror_rate, same_srv_rate, diff_srv_rate, srv_diff_host_rate, dst_host_count, dst_host_srv_count,
  dst_host_same_srv_rate, dst_host_diff_srv_rate, dst_host_same_src_port_rate, dst_host_srv_diff_host_rate,
  dst_host_serror_rate, dst_host_srv_serror_rate, dst_host_rerror_rate, dst_host_srv_rerror_rate, label
]
classes:
  Normal: []
  DoS: [back, land, neptune, pod, smurf, teardrop,
        apache2, mailbomb, processtable, udpstorm]
  Probe: [ipsweep, nmap, portsweep, satan,
          mscan, saint]
  R2L: [ftp_write, guess_passwd, imap, multihop, phf, spy, warezclient, warezmaster,
        named, sendmail, snmpgetattack, snmpguess, worm, xlock, xsnoop]
  U2R: [buffer_overflow, loadmodule, perl, rootkit,
        httptunnel, ps, sqlattack, xterm]
categorical: [protocol_type, service, flag]
rename: {class: label, labels: label}
