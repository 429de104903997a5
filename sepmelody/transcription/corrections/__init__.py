"""Corrections of a saved transcription: edited files, and changes of tempo, metre and phase."""
