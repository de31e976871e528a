"""What the pcap and pcapng scanners have in common: the record of a frame, and why a scan stops."""

import numpy as np

FRAME = np.dtype([(name, np.int64) for name in ("start", "captured_bytes", "wire_bytes", "time_ns", "link_type")])
NO_TIME = -1
NO_PACKET = -1  # the link type of a block that Wireshark numbers as a frame, though it holds no packet
MIN_RECORD_BYTES = 12

# Why a scan stopped: the data ran out, a header changes how to read on, or the next record is impossible.
NEEDS_BYTES, AT_HEADER, AT_DAMAGE = 0, 1, 2
