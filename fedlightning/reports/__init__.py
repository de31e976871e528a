"""Reports on a run or a study, from what their folders store."""

from fedlightning.reports.page import report

__all__ = ["report"]
