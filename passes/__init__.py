"""The passes, their registry and the pipeline."""
