"""`odd_coordinator.py KIT` sends a site one bad frame for each connection, and prints what the site then does."""

import sys

import msgpack
from nvflare.fuel.f3.message import AppIds
from nvflare.fuel.f3.sfm.constants import Types
from nvflare.fuel.f3.sfm.prefix import PREFIX_STRUCT

from fedlightning.deployment.identity import Kit
from fedlightning.deployment.network import APP_ID
from fedlightning.deployment.tls import Gate


def frame(kind, app_id=0, header=b"", payload=b"", length=None):
    length = length or PREFIX_STRUCT.size + len(header) + len(payload)
    return PREFIX_STRUCT.pack(length, len(header), kind, 0, 0, app_id, 1, 1) + header + payload


GREETING = frame(Types.READY, payload=msgpack.packb({"endpoint_name": "server"}))
BAD_FRAMES = {
    "cell request": frame(Types.DATA, AppIds.CELL_NET, payload=b"request"),
    "routing header": frame(Types.DATA, APP_ID, header=msgpack.packb({"destination": "B"})),
    "oversized": frame(Types.DATA, APP_ID, length=2**30),
    "second greeting": GREETING,
    "ping": frame(Types.PING),
}

if __name__ == "__main__":
    gate = Gate(Kit.open(sys.argv[1]))
    with gate.listen() as listener:
        for name, bad_frame in BAD_FRAMES.items():
            channel = gate.admit(listener.accept()[0])
            length = PREFIX_STRUCT.unpack(channel.read(PREFIX_STRUCT.size))[0]
            greeting = msgpack.unpackb(channel.read(length - PREFIX_STRUCT.size))
            assert sorted(greeting) == ["endpoint_name", "timestamp"]
            channel.write(GREETING + bad_frame)
            try:
                channel.read(1)
                print(f"{name}: answered")
            except OSError:
                print(f"{name}: closed")
            channel.close()
