"""The passes over ATen ops, at the `torch` stage."""
