"""Pitch tracking, voicing detection and vocal segments."""
