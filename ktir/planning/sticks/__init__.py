"""Choosing what lies along each tensor's sticks, and making the moves that this calls for."""
