"""Plots and HTML audio players, for notebooks, reports and songs."""
