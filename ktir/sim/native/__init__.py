"""Vector code for this CPU, which MLIR's ExecutionEngine compiles. NumPy can do all of it too."""
