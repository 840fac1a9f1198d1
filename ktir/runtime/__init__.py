"""What stands behind a `Program`: its stages, its weights, and the choice of one for each call."""
