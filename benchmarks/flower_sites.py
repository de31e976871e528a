"""Runs `flower_app` in Flower's deployment runtime: a SuperLink and SuperNodes, each in a network namespace.

TLS is on and secure aggregation is off. The defaults hold, except those that would reach the internet.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.deployment.namespaces import COORDINATOR, PORT, machines, wait_until

APP = Path(__file__).with_name("flower_app")
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def flower_round_ends(
    environment: Path, sites: list[str], weights: int, rounds: int, limit_seconds: float
) -> list[float]:
    """The server's clock at the end of each round, from round 0. `environment` is a virtual one that holds Flower."""
    programs = environment.absolute() / "bin"
    with tempfile.TemporaryDirectory() as top, machines(sites) as network, ExitStack() as stack:
        folder = Path(top)
        log, ends = folder / "log", folder / "round_ends.json"
        output = stack.enter_context(log.open("a"))

        def start(party: str, program: str, *arguments: object) -> subprocess.Popen:
            home = str(folder / party)
            variables = OFFLINE | {"HOME": home, "FLWR_HOME": home, "PATH": f"{programs}:{os.environ['PATH']}"}
            options = {"env": variables, "cwd": folder, "stdout": output, "stderr": output, "start_new_session": True}
            process = network.start(party, [programs / program, *arguments], **options)
            stack.callback(_kill_with_children, process)
            return process

        certificate, key = _make_certificate(folder)
        (folder / "coordinator").mkdir()
        (folder / "coordinator" / "config.toml").write_text(
            f'[superlink.benchmark]\naddress = "{network.address}"\nroot-certificates = "{certificate}"\n'
        )
        tls = f"--ssl-ca-certfile={certificate}", f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}"
        link = start("coordinator", "flower-superlink", f"--host={COORDINATOR}", f"--port={PORT}", *tls)
        wait_until(lambda: link.poll() is not None or network.address in network.listening("coordinator"))
        for site in sites:
            start(site, "flower-supernode", f"--superlink={network.address}", f"--root-certificates={certificate}")
        settings = f'sites={len(sites)} weights={weights} rounds={rounds} round-ends="{ends}"'
        run = start("coordinator", "flwr", "run", APP, "benchmark", "--stream", f"--run-config={settings}")
        with suppress(subprocess.TimeoutExpired):
            run.wait(limit_seconds)
        if not ends.exists():
            sys.exit(f"{log.read_text()}\nFlower's run failed, or took more than {limit_seconds:g} seconds.")
        return json.loads(ends.read_text())


def _make_certificate(folder: Path) -> tuple[Path, Path]:
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=superlink -addext"
    arguments = [f"subjectAltName=IP:{COORDINATOR}", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    return certificate, key


def _kill_with_children(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
