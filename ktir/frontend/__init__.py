"""From a PyTorch model to the `torch` stage, and from a Python call to its tensors and back."""
