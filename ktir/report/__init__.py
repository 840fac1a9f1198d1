"""What a plan costs, op by op: as a table, as JSON and as a page."""

from ktir.report.build import build_report
from ktir.report.report import Report

__all__ = ["Report", "build_report"]
