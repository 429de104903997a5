"""Transcription of a separated song to notes, chords, lyrics, MIDI and a score."""
