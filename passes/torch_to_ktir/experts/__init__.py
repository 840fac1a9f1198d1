"""Mixtures of experts: the forms in which the device runs them, and the choice among those."""
