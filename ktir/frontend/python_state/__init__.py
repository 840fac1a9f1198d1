"""The Python objects that a model reaches: watching them, and redoing what it does to them."""
