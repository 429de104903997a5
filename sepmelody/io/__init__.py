"""Codecs and parsers for audio, annotations, MIDI and tensors."""
