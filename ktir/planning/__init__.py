"""Decisions as pure functions of plain data; the passes gather it and write the answers back."""
