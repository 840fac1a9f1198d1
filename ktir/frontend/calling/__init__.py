"""How a call's arguments and results map to the tensors of a program."""
