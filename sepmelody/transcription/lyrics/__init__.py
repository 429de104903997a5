"""Lyrics: parsing, forced alignment with the vocals, and assignment of syllables to notes."""
