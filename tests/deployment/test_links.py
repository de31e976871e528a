"""The link layer, over the folder carrier."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedlightning.deployment import folder, links
from fedlightning.deployment.envelopes import ANSWER, REQUEST, Header, request_digest, seal, unseal
from fedlightning.deployment.links import coordinator_link, site_link
from fedlightning.errors import UserError
from tests.deployment.namespaces import wait_until


def request(kits, number, payload=b"work", run_id="run", started_ns=100, site="A"):
    roster = kits["coordinator"].roster_fingerprint
    digest = request_digest(roster, run_id, number, payload).hex()
    header = Header(REQUEST, "coordinator", site, roster, run_id, started_ns, number, digest)
    return seal(kits["coordinator"], header, payload)


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "exchange/A/to-site").mkdir(parents=True)
    return tmp_path / "exchange/A/to-site"


@pytest.fixture
def site(federation, tmp_path):
    return lambda name="A": site_link(federation[name], tmp_path / name, tmp_path / "exchange")


@pytest.fixture
def coordinator(federation, tmp_path):
    return lambda run_id="run": coordinator_link(
        federation["coordinator"], run_id, tmp_path / "hub", tmp_path / "exchange"
    )


@pytest.fixture
def visit(site):
    """Has sites do one exchange each and exit, while the test's thread asks."""

    def exchange(name):
        with site(name) as link:
            asked = []
            wait_until(lambda: asked.append(link.next_request(wait=False)) or asked[-1], 20)
            link.answer(asked[-1], name.encode() + asked[-1].payload)
            return asked[-1]

    with ThreadPoolExecutor() as pool:
        yield lambda names: [pool.submit(exchange, name) for name in names]


def test_asks_are_answered_and_old_files_go(coordinator, visit, tmp_path):
    digests = set()
    with coordinator() as link:
        for number in (0, 1, 5):
            visits = visit("ABC")
            assert link.ask(number, dict.fromkeys("CBA", b"!")) == {"A": b"A!", "B": b"B!", "C": b"C!"}
            assert {(done.result().run_id, done.result().number) for done in visits} == {("run", number)}
            digests |= {done.result().digest for done in visits}
        with pytest.raises(ValueError, match="higher number"):
            link.ask(4, {"A": b""})
    assert len(digests) == 3
    assert [path.name[:6] for path in (tmp_path / "exchange").rglob("*.message")] == ["answer"] * 3


def test_a_quorum_goes_on_and_the_absent_site_skips_ahead(coordinator, visit, site, logged):
    with coordinator() as link:
        visit("A")
        assert link.ask(0, dict.fromkeys("AB", b"0"), quorum=1, wait_seconds=0.05) == {"A": b"A0"}
        visit("B")[0].result()
        visit("A")
        assert link.ask(1, dict.fromkeys("AB", b"1"), quorum=1) == {"A": b"A1"}
        visit("A")
        assert link.ask(2, dict.fromkeys("AB", b"2"), quorum=1) == {"A": b"A2"}
        assert visit("B")[0].result().number == 2
        visits = visit("AB")
        assert link.ask(3, dict.fromkeys("AB", b"3"), quorum=1, wait_seconds=60) == {"A": b"A3", "B": b"B3"}
        assert [done.result().number for done in visits] == [3, 3]
    assert "It is stale" in logged.text


def test_a_restarted_coordinator_needs_no_site_for_what_was_answered(coordinator, visit, tmp_path):
    with coordinator() as link:
        (done,) = visit("A")
        link.ask(3, {"A": b"x"})
        done.result()
    shutil.rmtree(tmp_path / "exchange")
    with coordinator() as link:
        assert link.ask(3, {"A": b"x"}) == {"A": b"Ax"}
    with coordinator() as link, pytest.raises(UserError, match="already answered request 3"):
        link.ask(3, {"A": b"y"})


def test_a_restarted_site_repeats_its_answer_but_never_gives_another(federation, site, inbox, logged):
    (inbox / "first").write_bytes(request(federation, 4))
    with site() as link:  # killed before it answers
        assert link.next_request().number == 4
    with site() as link:
        asked = link.next_request()
        link.answer(asked, b"done")
        with pytest.raises(ValueError, match="has been answered"):
            link.answer(asked, b"other")
    outbox = inbox.with_name("to-coordinator")
    shutil.rmtree(outbox)
    (inbox / "changed").write_bytes(request(federation, 4, b"other work"))
    (inbox / "lower").write_bytes(request(federation, 3))
    with site() as link:
        assert link.next_request(wait=False) is None
    (path,) = outbox.glob("answer-*")
    message = unseal(federation["coordinator"], path.read_bytes())
    assert (message.header.kind, message.header.request_digest, message.payload) == (
        ANSWER,
        asked.digest.hex(),
        b"done",
    )
    for words in ("first. It is repeated", "lower. It is stale", "changed. It is request 4 again"):
        assert words in logged.text


def test_a_folder_serves_one_run(federation, site, inbox, logged):
    (inbox / "leftover").write_bytes(request(federation, 90, run_id="earlier", started_ns=99))
    (inbox / "current").write_bytes(request(federation, 0))
    with site() as link:
        link.answer(link.next_request(), b"")
    assert "leftover. It is of another, earlier run" in logged.text
    (inbox / "next").write_bytes(request(federation, 1, run_id="later", started_ns=101))
    with pytest.raises(UserError, match="another --out"), site() as link:
        link.next_request()


def test_bad_files_are_told_apart_once_and_harm_nothing(federation, strangers, site, inbox, logged, monkeypatch):
    monkeypatch.setattr(folder, "RECHECK_SECONDS", 0)
    good = request(federation, 1, bytes(range(200)))
    files = {
        "cut": (good[:-100], "half-copied"),
        "unfilled": (good[:-100] + bytes(100), "half-copied"),
        "flipped": (good[:-70] + b"?" + good[-69:], "altered"),
        "longer": (good + b"\n", "malformed"),
        "text": (b"a shopping list", "malformed"),
        "future": (good[:9] + b"\2" + good[10:], "of another version"),
        "foreign": (request(strangers, 1), "a stranger's"),
        "for-b": (request(federation, 1, site="B"), "meant for someone else"),
        "huge": (good, "oversized"),
    }
    for name, (content, _) in files.items():
        (inbox / name).write_bytes(content)
    os.truncate(inbox / "huge", 2**33)
    (inbox.parent / "elsewhere").write_bytes(good)
    (inbox / "link").symlink_to(inbox.parent / "elsewhere")
    os.mkfifo(inbox / "pipe")
    with site() as link:
        assert [link.next_request(wait=False) for _ in range(3)] == [None] * 3
        (inbox / "cut").write_bytes(good)
        assert link.next_request(wait=False).payload == bytes(range(200))
    for name, (_, words) in (files | dict.fromkeys(["link", "pipe"], (None, "a link, or no plain file"))).items():
        assert logged.text.count(f"{inbox / name}. It is {words}") == 1
    assert len(logged.records) == len(files) + 2


def test_a_writer_mends_its_file_and_never_writes_through_a_link(federation, site, inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "RECHECK_SECONDS", 0)
    (inbox / "request").write_bytes(request(federation, 1))
    outbox, victim = inbox.with_name("to-coordinator"), tmp_path / "victim"
    victim.write_text("untouched")
    with site() as link:
        link.answer(link.next_request(), b"done")
        (path,) = outbox.iterdir()
        whole = path.read_bytes()
        path.unlink()
        for name in (path.name, f".{path.name}.partial"):
            (outbox / name).symlink_to(victim)
        link.next_request(wait=False)
        assert (path.read_bytes(), victim.read_text()) == (whole, "untouched")
    shutil.rmtree(outbox)
    outbox.symlink_to(tmp_path)
    with pytest.raises(UserError, match="is a link"), site():
        pass


def test_wrong_kits_and_a_missing_engine_are_named(federation, strangers, site, inbox, tmp_path, monkeypatch):
    (inbox / "request").write_bytes(request(federation, 1))
    with site() as link:
        link.answer(link.next_request(), b"done")
    monkeypatch.setattr(links, "find_spec", lambda name: None)
    exchange = tmp_path / "exchange"
    for link, words in [
        (site_link(federation["coordinator"], tmp_path, exchange), "Give a site's kit"),
        (coordinator_link(federation["A"], "run", tmp_path, exchange), "Give the coordinator's kit"),
        (site_link(federation["B"], tmp_path / "A", exchange), "belongs to another site"),
        (site_link(strangers["A"], tmp_path / "A", exchange), "another roster"),
        (site_link(federation["A"], tmp_path, None), "the extra `network`"),
    ]:
        with pytest.raises(UserError, match=words), link:
            pass


def test_kits_folders_and_masks_import_neither_torch_nor_nvflare():
    code = "import sys; from fedlightning.deployment import kits, links, masking; print(*sys.modules)"
    assert not {"torch", "nvflare"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
