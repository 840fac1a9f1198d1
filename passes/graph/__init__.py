"""The passes over device ops that have no layouts yet."""
