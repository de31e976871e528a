"""Every collector here is a socket that the test opens, on loopback or in its own folder."""

import os
import socket
import tempfile
import time

import pytest

from fedlightning.detection import syslog
from fedlightning.detection.syslog import Syslog
from fedlightning.errors import UserError
from tests.detection.events import health, incident, notice

TCP, UDP = socket.SOCK_STREAM, socket.SOCK_DGRAM


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(syslog, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(syslog, "_REFUSAL_SECONDS", 0.01)


def bound(kind, address=("127.0.0.1", 0), family=socket.AF_INET):
    listener = socket.socket(family, kind)
    listener.settimeout(20)
    listener.bind(address)
    return listener


def address_of(listener):
    host, port = listener.getsockname()[:2]
    return f"{'tcp' if listener.type == TCP else 'udp'}://{f'[{host}]' if ':' in host else host}:{port}"


def next_lines(listener, count):
    """The ends of the lines on the next connection, which is then closed."""
    with listener.accept()[0] as link, link.makefile("rb") as lines:
        link.settimeout(20)
        return [lines.readline().split()[-1].decode() for _ in range(count)]


def wait_for(caplog, text):
    deadline = time.monotonic() + 20
    while text not in caplog.text:
        assert time.monotonic() < deadline, caplog.text
        time.sleep(0.005)


@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
def test_a_datagram_has_the_header_of_rfc_5424(family, host):
    try:
        listener = bound(UDP, (host, 0), family)
    except OSError:
        pytest.skip("this machine has no IPv6")
    with listener, Syslog(address_of(listener).removeprefix("udp://")) as output:
        output.send(incident(sensor="Süd 1"), '{"a": 1}')
        header = f"<170>1 2023-11-14T22:14:01+00:00 S_d_1 fedlightning {os.getpid()} open -"
        assert listener.recv(999).decode() == header + ' {"a": 1}'
    assert output.undelivered == 0


def test_a_local_socket_gets_the_short_header_with_each_events_level():
    events = [incident(), notice(), incident(severity="low"), health("silent"), incident("close"), health("ok"), {}]
    with tempfile.TemporaryDirectory() as folder, bound(UDP, f"{folder}/log", socket.AF_UNIX) as listener:
        with Syslog(f"{folder}/log") as output:
            for event in events:
                output.send(event, "line")
        levels = (2, 3, 4, 4, 5, 6, 5)
        expected = [f"<{21 * 8 + level}>fedlightning[{os.getpid()}]: line" for level in levels]
        assert [listener.recv(999).decode() for _ in events] == expected


def test_nothing_is_lost_or_repeated_when_a_tcp_collector_starts_late_and_then_hangs_up(caplog):
    with bound(TCP) as listener, Syslog(address_of(listener)) as output:
        output.send(incident(), "1")
        wait_for(caplog, "cannot be reached")
        output.send(health("ok"), "stale"), output.send(incident(), "two\nlines")
        listener.listen()
        assert next_lines(listener, 2) == ["1", "lines"]
        output.send(incident(), "3"), output.send(incident(), "4")
        assert next_lines(listener, 2) == ["3", "4"]
    assert output.undelivered == 0 and "reached again: 2 event(s) waited" in caplog.text


def test_events_wait_while_a_udp_port_is_closed(caplog):
    with bound(UDP) as listener, bound(UDP) as other, Syslog(address_of(listener)) as output:
        listener.connect(other.getsockname())  # the port stays ours, and refuses everyone else
        output.send(incident(), "kept")
        wait_for(caplog, "cannot be reached")
        address = listener.getsockname()
        listener.close()
        with bound(UDP, address) as again:
            assert again.recv(999).endswith(b" kept")
    assert output.undelivered == 0


def test_what_is_never_delivered_is_counted(caplog, monkeypatch):
    monkeypatch.setattr(syslog, "MOST_WAITING", 5)
    with bound(TCP) as listener, Syslog(address_of(listener)) as output:
        for _ in range(8):
            output.send(incident(), "line")
        assert output.undelivered == 3 and "5 are waiting already" in caplog.text
    assert output.undelivered == 8 and "8 event(s) were not delivered" in caplog.text


def test_a_collector_that_stops_reading_blocks_nothing(monkeypatch):
    monkeypatch.setattr(syslog, "_CLOSE_SECONDS", 0.2)
    with bound(TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        listener.listen()
        with Syslog(address_of(listener)) as output:
            for _ in range(200):
                output.send(incident(), "x" * 50_000)
    assert output.undelivered > 100


@pytest.mark.parametrize(
    "address", ["", "514", ":514", "::1", "tls://127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "a b", "a..b", __file__]
)
def test_a_bad_address_is_refused_at_once(address):
    with pytest.raises(UserError, match="Give HOST, HOST:PORT"):
        Syslog(address)


def test_an_unknown_name_is_refused_but_a_name_server_that_is_down_is_waited_for(monkeypatch):
    def fail(*arguments, **options):
        raise socket.gaierror(code, "no answer")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    code = socket.EAI_NONAME
    with pytest.raises(UserError, match="the host is unknown"):
        Syslog("siem.invalid")
    code = socket.EAI_AGAIN
    with Syslog("siem.invalid") as output:
        output.send(incident(), "line")
    assert output.undelivered == 1
