"""Print pip constraints that hold each dependency in pyproject.toml at its lowest allowed version."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    for requirement in project["dependencies"] + extras:
        found = re.match(r"([\w.-]+)(?:\[.*?\])? *[>=~]= *([\w.]+)", requirement)
        if not found:
            raise SystemExit(f"In pyproject.toml, {requirement!r} must start with its lowest version: name>=1.2")
        print(f"{found[1]}=={found[2]}")
