"""Damaged captures give a result or a message: no crash, hang, or read outside an array."""

import os
import random
import subprocess
import sys
from contextlib import suppress

import pytest

from fedlightning.errors import UserError
from tests.traffic import wire
from tests.traffic.capture import test_containers
from tests.traffic.fuzz import damaged, read_to_windows

FRAMES = [
    *wire.every_wrapping().values(),
    (1, wire.ethernet(wire.ipv6(wire.options6(wire.fragment6(wire.udp(payload=bytes(8)), more=1), kind=0)))),
    (1, wire.frame((17, bytes(8)), offset=8)),
]


def test_every_damaged_frame_is_used_or_counted():
    draw = random.Random(0)
    frames = [(link_type, damaged(data, draw)) for link_type, data in draw.choices(FRAMES, k=50_000)]
    for link_type in {link_type for link_type, _ in FRAMES}:
        records = wire.spaced(data for kind, data in frames if kind == link_type)
        assert read_to_windows(wire.pcap(records, link_type), 50_000) == len(records)


def test_damaged_files_read_the_same_in_any_chunks():
    draw, read = random.Random(1), 0
    files = [wire.mixed_links(FRAMES[-5:]), *test_containers.FILES.values()]
    for _ in range(500):
        data = draw.choice(files)
        data = damaged(draw.choice(test_containers.PACKERS)(data) if draw.random() < 0.3 else data, draw)
        with suppress(UserError):
            assert read_to_windows(data, 1 << 20) == read_to_windows(data, 700)
            read += 1
    assert read > 400


@pytest.mark.slow
def test_the_same_with_bounds_checks(tmp_path):
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", __file__]
    result = subprocess.run(command, env=checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_short_fuzz_from_the_simulators_captures_with_bounds_checks(tmp_path):
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.traffic.fuzz", "--cases", "500"]
    result = subprocess.run(command, env=checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "'cases': 500" in result.stdout
