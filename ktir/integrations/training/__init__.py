"""A training step as one function: forward, backward, and the optimiser's update."""
