"""Federated intrusion detection for industrial networks. Importing this package imports nothing heavy."""

from pathlib import Path

# In a checkout, datamodules/, callbacks/ and configs/ lie beside this package; a wheel has them inside it.
if not (Path(__file__).parent / "datamodules").is_dir():
    __path__.append(str(Path(__file__).parents[1]))
