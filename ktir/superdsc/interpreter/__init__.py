"""Runs and verifies SuperDSC from its files alone, in NumPy.

Nothing here shares address or layout code with the compiler or the emitter, so a mistake there
cannot cancel out against the same mistake here.
"""
