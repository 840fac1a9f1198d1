"""Tracing one call of a model into a graph, with our own tape or with `torch.export`."""
