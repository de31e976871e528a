"""Ranks that a launcher starts, on two "machines": network namespaces that the test makes and joins."""

import os
import shutil
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch

import fedlightning
from fedlightning.cli import main
from fedlightning.errors import UserError
from fedlightning.simulation import launchers, ranks
from fedlightning.simulation.launchers import outside_launch
from fedlightning.training import modes
from fedlightning.training.choice import TrainerChoice
from fedlightning.training.modes import ExecutionMode
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import repeat
from tests.samples import write_window_folders
from tests.test_commands import FLAD, SMALL, assert_same_result, devices_of, flags
from tests.training.helpers import model_and_samples

ADDRESSES = ("10.203.0.1", "10.203.0.2")
FIT = ["-m", "fedlightning", "fit", f"--config={FLAD}"]


@pytest.fixture(scope="module")
def machines():
    names = [f"fedlightning-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("no right to make network namespaces")
    try:
        lines = [f"netns add {names[1]}", f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
        for name, address in zip(names, ADDRESSES, strict=True):
            lines += [f"-n {name} address add {address}/24 dev wire", f"-n {name} link set wire up"]
            lines += [f"-n {name} link set lo up"]
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return SMALL | {"data.path": write_window_folders(tmp_path_factory.mktemp("windows")), "devices": "auto"}


def torchrun(machine, arguments):
    options = f"--nnodes=2 --nproc-per-node=2 --node-rank={machine} --master-addr={ADDRESSES[0]}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split(), *FIT, *arguments]


def srun(machine, arguments):
    """With the variables that srun sets, but without SLURM."""
    job = f"JOB_ID=7 JOB_NAME=fit NODELIST={ADDRESSES[0]} NTASKS=2 NNODES=2 STEP_NUM_TASKS=2 STEP_NUM_NODES=2"
    variables = f"{job} PROCID={machine} NODEID={machine} LOCALID=0".split()
    return ["env", *(f"SLURM_{variable}" for variable in variables), sys.executable, *FIT, *arguments]


def run_on(machines, commands):
    """Each launcher's exit status, stdout and stderr."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    inside = ["env", "GLOO_SOCKET_IFNAME=wire", "timeout", "120"]
    processes = [
        subprocess.Popen(["ip", "netns", "exec", machine, *inside, *command], **options)
        for machine, command in zip(machines, commands, strict=True)
    ]
    outputs = [process.communicate() for process in processes]
    return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]


@pytest.mark.parametrize("launcher", [torchrun, srun])
def test_two_machines_resume_a_run_bit_equal_to_one_process(machines, settings, tmp_path, launcher):
    fedlightning.fit(FLAD, settings | {"devices": 1}, out=tmp_path / "one", quiet=True)
    fedlightning.fit(FLAD, settings | {"devices": 1, "rounds": 1}, out=tmp_path / "0", quiet=True)
    commands = [launcher(m, [*flags(settings), "--resume", f"--out={tmp_path / str(m)}"]) for m in range(2)]
    first, second = run_on(machines, commands)
    assert first[0] == second[0] == 0, first[2] + second[2]
    assert_same_result(tmp_path / "one", tmp_path / "0")
    assert (first[1].count("global test"), second[1], (tmp_path / "1").exists()) == (1, "", False)
    assert len(devices_of(tmp_path / "0")[-1]["ranks"]) == (4 if launcher is torchrun else 2)


def test_machines_with_other_settings_are_refused(machines, settings, tmp_path):
    commands = [srun(m, [*flags(settings), f"--seed={m}", f"--out={tmp_path}"]) for m in range(2)]
    for status, _, errors in run_on(machines, commands):
        assert status == 2
        assert "On rank 1, seed is 1, but on rank 0 it is 0" in errors


def slurm(monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*f"SLURM_{variable}".split("="))


def test_a_batch_script_and_an_interactive_shell_are_one_process(monkeypatch):
    slurm(monkeypatch, "NTASKS=3 PROCID=0")
    assert outside_launch() is None
    slurm(monkeypatch, "STEP_NUM_TASKS=3 STEP_NUM_NODES=2")
    assert outside_launch().ranks == 3
    slurm(monkeypatch, "PTY_PORT=40000")
    assert outside_launch() is None
    slurm(monkeypatch, "PROCID=1")
    with pytest.raises(UserError, match="leave out --pty"):
        outside_launch()


def test_a_task_that_sees_its_own_gpu_alone_takes_that(monkeypatch):
    slurm(monkeypatch, "STEP_NUM_TASKS=4 STEP_NUM_NODES=1 PROCID=3 LOCALID=3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
    monkeypatch.setattr(ranks, "Fabric", fabric := Mock())
    kind, _ = ranks.choose_devices("auto", "auto", useful=9)
    ranks._fabric_of_rank(kind, outside_launch().local_rank)
    assert [fabric.call_args.kwargs[key] for key in ("accelerator", "devices")] == ["cuda", [0]]


def build_unlike_the_other_rank(folder, fabric):
    """Rank 1 wants CUDA graphs, as a GPU would, and cannot stack."""
    model, wanted = model_and_samples("MLP", 1)[0], ExecutionMode(3, False, 2 * fabric.global_rank)
    modes.Replay = lambda step, *_: repeat(step)
    if fabric.global_rank:
        modes.stack_step = None
    _, mode = TrainerChoice.of(model, LocalSettings(), 8).build(model, None, wanted, {}, partial(ranks.gather, fabric))
    (folder / str(fabric.global_rank)).write_text(repr(ranks.gather(fabric, tuple(mode))))


def test_unlike_machines_stay_in_step_and_agree_on_the_stack(tmp_path):
    ranks.launch(partial(build_unlike_the_other_rank, tmp_path), "cpu", 2)
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text() == "[(1, False, 0, None), (1, False, 2, None)]"


@pytest.mark.parametrize("command", ["fit", "sweep"])
def test_on_windows_one_line_names_wsl(monkeypatch, capsys, command):
    monkeypatch.setattr(launchers, "sys", Mock(platform="win32"))
    assert main([command, "--config=any"]) == 2
    assert capsys.readouterr().err == "error: Training needs Linux or macOS. On Windows, run this command in WSL.\n"


def build_beside_a_rank_that_cannot_trace(folder, fabric):
    if fabric.global_rank:
        modes.graph_step = Mock(side_effect=RuntimeError)
    model, wanted = model_and_samples("MLP", 1)[0], ExecutionMode(products="torch")
    _, mode = TrainerChoice.of(model, LocalSettings(), 8).build(model, None, wanted, {}, partial(ranks.gather, fabric))
    (folder / str(fabric.global_rank)).write_text(str(mode))


def test_all_ranks_take_the_mode_that_each_can_have(tmp_path):
    ranks.launch(partial(build_beside_a_rank_that_cannot_trace, tmp_path), "cpu", 2)
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text() == "eager"
