"""The shipped data sources."""

from .cicddos2019 import CICDDoS2019
from .edge_iiotset import EdgeIIoTset
from .flad import FladWindows
from .sites import SitesFile
from .table import Table

__all__ = ["CICDDoS2019", "EdgeIIoTset", "FladWindows", "SitesFile", "Table"]
