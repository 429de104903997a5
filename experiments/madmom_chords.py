"""Write madmom's chord estimates as .lab files: python experiments/madmom_chords.py OUTPUT DATA.

This is the deep chroma recognizer of Korzeniowski and Widmer (2016). madmom 0.16.1 requires a
separate environment, with NumPy below 1.24, and the ffmpeg command.
"""

import collections.abc
import sys
from pathlib import Path

if __name__ == "__main__":
    collections.MutableSequence = collections.abc.MutableSequence  # madmom uses the removed alias
    from madmom.audio.chroma import DeepChromaProcessor
    from madmom.features.chords import DeepChromaChordRecognitionProcessor
    from madmom.io import write_chords

    output_directory, data_directory = map(Path, sys.argv[1:])
    paths = {path.stem: path for path in data_directory.glob("gtzan/*.ogg")}
    paths |= {path.parent.name: path for path in data_directory.glob("songs/*/audio.*")}
    compute_chroma, recognize_chords = DeepChromaProcessor(), DeepChromaChordRecognitionProcessor()
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, path in sorted(paths.items()):
        chords = recognize_chords(compute_chroma(str(path)))
        write_chords(chords, str(output_directory / f"{name}.lab"))
