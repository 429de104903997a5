"""Metrics for separation, melody, transcription and search, and their registry."""
