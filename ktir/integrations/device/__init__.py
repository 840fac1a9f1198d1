"""The torch device "spyre", in pure Python. `ktir.spyre` registers it."""
