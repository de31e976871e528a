"""Federated intrusion detection for industrial networks. Importing this package imports nothing heavy."""

from importlib import import_module
from pathlib import Path
from typing import Any

from fedlightning.telemetry import switch_off_telemetry

switch_off_telemetry()

# In a checkout, datamodules/, callbacks/ and configs/ lie beside this package; a wheel has them inside it.
if not (Path(__file__).parent / "datamodules").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

_HOMES = dict.fromkeys(("fit", "prepare", "test"), "api")
_HOMES |= {"inspect": "traffic.capture.inspection", "report": "reports", "sweep": "studies.sweep"}
_HOMES |= {"export": "runs.export", "calibrate": "detection.calibration", "detect": "detection.alerts"}
__all__ = ["calibrate", "detect", "export", "fit", "inspect", "prepare", "report", "sweep", "test"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
