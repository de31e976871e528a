"""Kills, hangs, full disks and other people's folders, with real processes."""

import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import fedlightning
from fedlightning.cli import main
from fedlightning.errors import RunFailed, UserError
from fedlightning.models import MLP
from fedlightning.simulation import watchdog
from tests.samples import write_window_folders
from tests.test_commands import FLAD, SMALL, assert_same_result, events_of, metrics_of, start

ENDLESS = {"rounds": 5000, "compile": False}


class Faulty(MLP):
    """Fails in its training step on the rank that a file names, once that file is there."""

    def loss(self, batch):
        order = Path(os.environ["FAULT_FILE"])
        rank, _, fault = (order.read_text() if order.exists() else "").partition(" ")
        if rank == os.environ.get("LOCAL_RANK", "0") and len(batch.y) == SMALL["local.batch_size"]:  # not in the probe
            if fault == "raises":
                raise ZeroDivisionError("made to fail")
            while fault == "spins":
                pass
            time.sleep(600) if fault == "sleeps" else os.kill(os.getpid(), getattr(signal, fault))
        return super().loss(batch)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return SMALL | {"data.path": write_window_folders(tmp_path_factory.mktemp("windows")), "model": "MLP"}


def await_round(process, number):
    next(line for line in process.stderr if line.startswith("round") and int(line[5:].partition("/")[0]) >= number)


def assert_all_end(processes):
    deadline = time.monotonic() + 30
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} is left behind"
                time.sleep(0.1)


@pytest.mark.parametrize(
    ("rank", "fault", "words"),
    [
        (0, "raises", "Rank 0 failed"),
        (0, "SIGKILL", "Rank 0 was killed by SIGKILL"),
        pytest.param(1, "raises", "Rank 1 failed", marks=pytest.mark.slow),
        pytest.param(1, "SIGSEGV", "Rank 1 was killed by SIGSEGV", marks=pytest.mark.slow),
        pytest.param(0, "sleeps", "Rank 0 hangs", marks=pytest.mark.slow),
        pytest.param(1, "SIGSTOP", "Rank 1 hangs", marks=pytest.mark.slow),
        (1, "spins", "Rank 1 hangs"),
    ],
)
def test_a_failing_rank_ends_the_run_and_is_named_with_round_and_client(small, tmp_path, rank, fault, words):
    settings = small | ENDLESS | {"devices": 2, "model": f"{__name__}.Faulty", "out": tmp_path / "run"}
    more = ["--timeout=5"] * (fault == "spins")
    with start(settings, *more, env=os.environ | {"FAULT_FILE": str(tmp_path / "fault")}) as process:
        await_round(process, 1)
        ranks = psutil.Process(process.pid).children(recursive=True)
        (tmp_path / "fault").write_text(f"{rank} {fault}")
        assert_all_end(ranks)
        errors = process.stderr.read()
    assert process.returncode == 1
    last = errors.splitlines()[-1]
    assert f"{words} in round " in last
    assert "while training the client 'site-" in last
    assert "--resume" in errors


def test_a_lone_rank_that_hangs_or_raises_says_where(small, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_FILE", str(tmp_path / "fault"))
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 1)
    (tmp_path / "fault").write_text("0 sleeps")
    with pytest.raises(RunFailed, match="Rank 0 hangs in round 1, while training the client 'site-"):
        fedlightning.fit(FLAD, small | {"model": f"{__name__}.Faulty"}, out=tmp_path / "a")
    (tmp_path / "fault").write_text("0 raises")
    with pytest.raises(ZeroDivisionError, match="Rank 0 failed in round 1, while training the client 'site-"):
        fedlightning.fit(FLAD, small | {"model": f"{__name__}.Faulty"}, out=tmp_path / "b")


def test_a_whole_run_listens_on_loopback_and_ends_with_its_parent(small, tmp_path):
    with start(small | ENDLESS | {"devices": 3, "out": tmp_path}) as process:
        await_round(process, 1)
        ranks = psutil.Process(process.pid).children(recursive=True)
        sockets = [c for each in (psutil.Process(process.pid), *ranks) for c in each.net_connections()]
        ranks[0].suspend()
        process.kill()
    assert {address.ip for c in sockets for address in (c.laddr, c.raddr) if address} == {"127.0.0.1"}
    assert_all_end(ranks)


@pytest.mark.slow
def test_kills_at_random_moments_and_in_mid_checkpoint_change_nothing(small, tmp_path):
    settings = small | {"rounds": 150, "compile": False, "strategy": "Scaffold", "faults.dropout": 0.1}
    fedlightning.fit(FLAD, settings, out=tmp_path / "whole")
    draw, run, caught = random.Random(0), tmp_path / "killed", 0
    for turn in range(10):
        with start(
            settings | {"devices": draw.randint(1, 3), "out": run}, "--resume", start_new_session=True
        ) as process:
            next(line for line in process.stderr if line.startswith("Training"))
            time.sleep(draw.uniform(0, 0.1 * turn))
            partial = run / "checkpoints" / "last.partial"
            while turn % 2 and not partial.exists() and process.poll() is None:
                pass
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        caught += partial.exists()
        partial.unlink(missing_ok=True) if turn < 9 else None  # so that the next wait is for a new one
    assert caught
    for _ in range(2):  # also once it has finished
        fedlightning.fit(FLAD, settings, out=run, resume=True)
    assert_same_result(tmp_path / "whole", run)
    whole, killed = events_of(tmp_path / "whole"), events_of(run)
    for tag in (tag for tag in whole.Tags()["scalars"] if not tag.startswith("device_seconds")):
        assert [(e.step, e.value) for e in killed.Scalars(tag)] == [(e.step, e.value) for e in whole.Scalars(tag)]


def test_resuming_a_finished_run_logs_its_test_once(small, tmp_path):
    for _ in range(2):
        fedlightning.fit(FLAD, small, out=tmp_path, resume=True, quiet=True)
    assert len(events_of(tmp_path).Scalars("test/accuracy")) == 1


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("no right to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk])


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_full_disk_leaves_the_last_checkpoint_whole(small, small_disk, tmp_path, devices):
    settings = small | {"rounds": 150, "compile": False}
    with start(settings | {"devices": devices, "out": small_disk / "run"}) as process:
        await_round(process, 2)
        while process.poll() is None:
            with suppress(OSError), (small_disk / "filler").open("ab", buffering=0) as filler:
                filler.write(bytes(2**23))
        errors = process.stderr.read()
    assert process.returncode == 2
    assert "No space left on device" in errors.splitlines()[-1]
    assert "Traceback" not in errors
    (small_disk / "filler").unlink()
    fedlightning.fit(FLAD, settings, out=small_disk / "run", resume=True)
    fedlightning.fit(FLAD, settings, out=tmp_path / "whole")
    assert_same_result(tmp_path / "whole", small_disk / "run")


@pytest.mark.slow
def test_two_runs_at_once_share_an_empty_cache_and_get_a_folder_each(small, tmp_path):
    environment = os.environ | {"FEDLIGHTNING_CACHE": str(tmp_path / "cache")}
    processes = [start(small | {"compile": True}, cwd=tmp_path, env=environment) for _ in range(2)]
    assert sum("Compiling" in process.communicate()[1] for process in processes) == 1
    first, second = sorted(tmp_path.glob("logs/*/version_*"))
    assert metrics_of(first)["compiled"]
    assert_same_result(first, second)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_another_persons_run_folder_runs_no_code_and_leads_no_write_elsewhere(small, tmp_path, capsys):
    run, mine = tmp_path / "run", tmp_path / "mine"
    fedlightning.fit(FLAD, small, out=run)
    mine.mkdir(), (mine / "file").write_text("mine")
    for name in ("report.partial", "config.partial", "checkpoints/best.partial"):
        (run / name).symlink_to(mine / "file")
    fedlightning.fit(FLAD, small, out=run, resume=True)
    shutil.rmtree(run / "tables")
    (run / "tables").symlink_to(mine)
    with pytest.raises(UserError, match="is a link"):
        fedlightning.report(run)

    torch.save({"state_dict": Payload(mine / "made"), "fedlightning": {}}, run / "checkpoints" / "best.ckpt")
    for command in (["test", str(run)], ["export", str(run), f"--out={tmp_path / 'detector'}"]):
        assert main(command) == 2
        assert "is damaged, or is not a checkpoint" in capsys.readouterr().err
    assert [path.read_text() for path in mine.iterdir()] == ["mine"]
