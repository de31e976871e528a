"""A coordinator and the simulated plant's four sites, as five processes: python -m examples.federation"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

SITES = [f"client-{number}" for number in range(1, 5)]
PROGRAM = [sys.executable, "-m", "fedlightning"]

if __name__ == "__main__":
    Path("logs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="federation_", dir="logs"))
    subprocess.run(
        [*PROGRAM, "kits", "--sites", *SITES, "--coordinator=127.0.0.1:8002", f"--out={folder}/kits"], check=True
    )

    def party(name: str) -> list[str]:
        return [f"--kit={folder}/kits/{name}", f"--out={folder}/{name}"]

    with ExitStack() as stack:
        sites = []
        for name in SITES:  # without --data.path, each takes its own client of the simulated plant
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            sites.append(subprocess.Popen([*PROGRAM, "join", *party(name)], stdout=log, stderr=log))
            stack.callback(sites[-1].kill)
        serve = [*PROGRAM, "serve", "--config=feddynst_edge", *party("coordinator"), *sys.argv[1:]]
        failed = subprocess.run(serve).returncode or any(site.wait() for site in sites)
    print(f"Each site's model, record and log are in {folder}.")
    sys.exit(failed)
