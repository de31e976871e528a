"""No command reaches out of its machine, or leaves a file in the home. Each runs in a network namespace."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.detection.traffic import polling, spoofed, write

ROOT = Path(__file__).parents[1]
NAMESPACE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
STRACE = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "--trace=execve,connect,sendto,sendmsg,sendmmsg"]
SMALL = "--data.path sites.yaml --data.simulated_episodes 400"
COMMANDS = [
    "configs --out copied",
    "inspect flood.pcap",
    f"prepare --config plant {SMALL}",
    f"fit --config plant {SMALL} --rounds 12 --local.batch_size 64 --accelerator cpu --devices 2 --out run",
    "test run",
    "report run",
    f"sweep --config study.yaml --base plant {SMALL} --rounds 1 --devices 1 --out study",
    "export run --out detector",
    "calibrate detector normal.pcap",
    "detect detector flood.pcap",
]


def reaches_out(line):
    """Whether a line of strace's names another machine, a name server, or systemd's resolver."""
    addresses = map(ipaddress.ip_address, re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.+?)"', line))
    outside = any(not (getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
    return outside or "htons(53)" in line or "/systemd/resolve" in line


def run_isolated(command, folder, package=ROOT):
    """The command's calls that reach out, and what then lies in the home beside our cache."""
    home, trace = folder / "home", folder / "trace.txt"
    home.mkdir(exist_ok=True)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(package)}
    program = [*STRACE, f"--output={trace}", sys.executable, "-m", "fedlightning", *command.split()]
    done = subprocess.run(
        [*NAMESPACE, *WITH_LOOPBACK, *program], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    calls, cache = trace.read_text().splitlines(), home / ".cache" / "fedlightning"
    assert "execve" in calls[0]
    assert "--devices 2" not in command or any("AF_INET" in call for call in calls), "strace does not see the ranks"
    strays = [path for path in home.rglob("*") if not path.is_relative_to(cache) and path != cache.parent]
    return list(filter(reaches_out, calls)), [str(path.relative_to(home)) for path in strays]


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ('sin_port=htons(443), sin_addr=inet_addr("192.0.2.1")', True),
        ('sin6_port=htons(443), inet_pton(AF_INET6, "2001:db8::1", &sin6_addr)', True),
        ('sin_port=htons(53), sin_addr=inet_addr("127.0.0.53")', True),
        ('sin_port=htons(5353), sin_addr=inet_addr("127.0.0.1")', False),
        ('sin6_port=htons(29500), inet_pton(AF_INET6, "::ffff:127.0.0.1", &sin6_addr)', False),
    ],
)
def test_a_trace_is_read_rightly(address, expected):
    assert reaches_out(f"7 connect(3, {{{address}}}, 16) = 0") == expected


@pytest.mark.slow
def test_no_command_reaches_out_or_leaves_a_file_in_the_home(tmp_path):
    if not all(map(shutil.which, ("unshare", "ip", "strace"))):
        pytest.skip("needs unshare, ip and strace")
    if subprocess.run([*NAMESPACE, *WITH_LOOPBACK, *STRACE, "true"], capture_output=True).returncode:
        pytest.skip("no right to make a network namespace, or to trace a process")
    write(tmp_path / "normal.pcap", polling(60, stations=12))
    write(tmp_path / "flood.pcap", polling(60), spoofed(3000, 25, 10))
    site = "[{files: normal.pcap, label: benign}]"
    (tmp_path / "sites.yaml").write_text(f"clients: {{pumps: {site}, valves: {site}}}")
    (tmp_path / "study.yaml").write_text("{bases: [plant], seeds: 1, methods: {net: {}, tree: {reference: tree}}}")
    for command in COMMANDS:
        calls, strays = run_isolated(command, tmp_path)
        assert not calls and not strays, "\n".join([command, *calls, *strays])
