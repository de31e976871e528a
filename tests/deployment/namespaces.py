"""A coordinator's and several sites' "machines": network namespaces on a bridge, which reach nothing else."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PORT = 8002
HUB, COORDINATOR = "10.204.0.1", "10.204.0.2"
_serial = itertools.count()


class Machines:
    """`address` is what the kits must name. With a delay it is a relay's, which passes on to the coordinator."""

    def __init__(self, parties, delay_seconds):
        prefix = f"fedlightning-{os.getpid()}-net{next(_serial)}"
        self.namespaces = {party: f"{prefix}-{index}" for index, party in enumerate([None, *parties])}
        self.ports = {party: f"port{index}" for index, party in enumerate(parties)}
        self.address = f"{HUB if delay_seconds else COORDINATOR}:{PORT}"
        self.processes = []

    def start(self, party, command, **options):
        """A process on that party's machine, which ends with the network at the latest. `options` are Popen's."""
        options.setdefault("env", os.environ | {"PYTHONPATH": str(ROOT)})
        inside = ["ip", "netns", "exec", self.namespaces[party]]
        self.processes.append(subprocess.Popen([*inside, *map(str, command)], **options))
        return self.processes[-1]

    def cut(self, party):
        """Packets to and from the party vanish, and neither end is told."""
        _ip(self.namespaces[None], f"link set {self.ports[party]} nomaster")

    def restore(self, party):
        _ip(self.namespaces[None], f"link set {self.ports[party]} master hub")

    def listening(self, party):
        """The TCP and UDP addresses that are open on the party's machine."""
        lines = subprocess.check_output(["ss", "-N", self.namespaces[party], "-Hlntu"], text=True).splitlines()
        return [line.split()[4] for line in lines]


@contextmanager
def machines(sites, delay_seconds=0.0):
    """Machines named "coordinator" and after the sites. The delay holds for each direction."""
    network, made = Machines(["coordinator", *sites], delay_seconds), []
    try:
        for name in network.namespaces.values():
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                pytest.skip("no right to make network namespaces")
            made.append(name)
        hub = network.namespaces[None]
        _ip(hub, "link add hub type bridge", f"address add {HUB}/24 dev hub", "link set hub up")
        for host, (party, port) in enumerate(network.ports.items(), start=2):
            name = network.namespaces[party]
            _ip(hub, f"link add {port} type veth peer name wire netns {name}", f"link set {port} master hub up")
            _ip(name, f"address add 10.204.0.{host}/24 dev wire", "link set wire up", "link set lo up")
        if delay_seconds:
            relay = Path(__file__).with_name("relay.py")
            network.start(None, [sys.executable, relay, HUB, COORDINATOR, PORT, delay_seconds])
            wait_until(lambda: network.listening(None))
        yield network
    finally:
        for process in network.processes:
            process.kill()
            process.wait()
        for name in made:
            subprocess.run(["ip", "netns", "delete", name])


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def _ip(namespace, *lines):
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input="\n".join(lines), text=True, check=True)
