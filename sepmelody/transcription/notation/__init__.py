"""Music notation: the score model, its layout, and export as MusicXML, MIDI, SVG and PDF."""
