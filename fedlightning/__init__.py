"""Federated intrusion detection for industrial networks. Importing this package imports nothing heavy."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from fedlightning.errors import UserError
from fedlightning.installs import missing_modules_explained
from fedlightning.telemetry import switch_off_telemetry

switch_off_telemetry()

__version__ = "0.1.0"
_PACKAGE = Path(__file__).parent
_BESIDE = () if (_PACKAGE / "datamodules").is_dir() else ("callbacks", "configs", "datamodules")


def path_in_package(relative: str) -> Path:
    """In a checkout, callbacks/, configs/ and datamodules/ lie beside this package. A wheel has them inside it."""
    return (_PACKAGE.parent if relative.partition("/")[0] in _BESIDE else _PACKAGE) / relative


class _CheckoutFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, child = name.partition(".")
        return PathFinder.find_spec(name, [str(_PACKAGE.parent)]) if package == __name__ and child in _BESIDE else None


if _BESIDE:
    sys.meta_path.insert(0, _CheckoutFinder)

_HOMES = dict.fromkeys(("fit", "prepare", "test", "predict", "importance"), "api")
_HOMES |= {"inspect": "traffic.capture.inspection", "report": "reports", "sweep": "studies.sweep"}
_HOMES |= {"export": "runs.export", "calibrate": "detection.calibration", "detect": "detection.alerts"}
_HOMES |= {"kits": "deployment.kits", "serve": "deployment.coordinator", "join": "deployment.joining"}
__all__ = [
    "calibrate",
    "detect",
    "export",
    "fit",
    "importance",
    "inspect",
    "join",
    "kits",
    "predict",
    "prepare",
    "report",
    "serve",
    "sweep",
    "test",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        with missing_modules_explained():
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    except UserError:
        if name != "test":
            raise
        return import_module(f"{__name__}.detection.drill").sensor_test
