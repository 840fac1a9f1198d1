"""The modelled cost of anyone's kernel: its work is read off a trace and given to `ktir.cost`."""
