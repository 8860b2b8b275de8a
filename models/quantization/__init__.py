"""Quantised weights: their checkpoint formats, their form in memory, and rounding at load."""
