"""A run's folder as a page. It reads the folder's files alone, and needs no torch."""

from rlkit.report.page import write_report

__all__ = ["write_report"]
