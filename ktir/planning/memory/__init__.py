"""Choosing where each buffer lives, and how it is padded."""
