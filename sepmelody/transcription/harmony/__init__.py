"""Chroma features, key estimation and chord recognition."""
