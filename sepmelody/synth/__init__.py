"""Synthetic singing, instruments and songs, for examples, tests and training."""
