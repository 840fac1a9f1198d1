"""Exporting a compiled program as upstream KTIR, in the forms that other tools run correctly."""

from ktir.upstream.export import export_functions, write_export

__all__ = ["export_functions", "write_export"]
