"""The card's formats and rules, and the geometry of an op on it. Plain values, with no MLIR."""
