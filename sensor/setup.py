"""`fedlightning-sensor`: the same package, with only the dependencies that detection needs. `make sensor` builds it.

Versions, packages and commands are read from the project's pyproject.toml.
"""

import re
import tomllib
from pathlib import Path

from setuptools import setup

NEEDED = ["backports.zstd", "filelock", "jinja2", "lz4", "numba", "numpy", "onnxruntime", "pyyaml", "xxhash"]
FOR_TABLES = ["pandas", "pyarrow", "python-calamine"]

HERE = Path(__file__).resolve().parent
whole = tomllib.loads((HERE.parent / "pyproject.toml").read_text(encoding="utf-8"))
project, layout = whole["project"], whole["tool"]["setuptools"]
requirements = {re.match(r"[\w.-]+", line)[0]: line for line in project["dependencies"]}
source = (HERE.parent / "fedlightning" / "__init__.py").read_text(encoding="utf-8")

setup(
    name="fedlightning-sensor",
    version=re.search(r'^__version__ = "(.+)"', source, re.MULTILINE)[1],
    description="fedlightning's intrusion detector, without training and without torch",
    python_requires=project["requires-python"],
    install_requires=[requirements[name] for name in NEEDED],
    extras_require={"tables": [requirements[name] for name in FOR_TABLES]},
    packages=layout["packages"],
    package_dir={package: f"../{folder}" for package, folder in layout["package-dir"].items()},
    package_data={"": layout["package-data"]["*"]},  # here, all packages are ""
    data_files=[("share/fedlightning", sorted(unit.name for unit in HERE.glob("*.service")))],
    entry_points={"console_scripts": [f"{name} = {function}" for name, function in project["scripts"].items()]},
)
