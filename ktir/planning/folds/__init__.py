"""Choosing how cores and time loops cut each op."""
