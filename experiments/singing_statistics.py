"""Compare the statistics of `sepmelody analyze` with those of the datasets' pitch labels.

    python experiments/singing_statistics.py DATA

vocadito also has note labels. For ADC2004, the reference notes are tracked on the labeled pitch.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import sepmelody
from sepmelody.datasets.public import load_adc2004, load_vocadito
from sepmelody.melody.statistics import describe_singing, sample_pitch


def describe_labels(song):
    notes = song.notes
    if notes is None:
        transcription = sepmelody.transcribe(song.mixture, pitch=song.melody)
        pairs = zip(transcription.notes, transcription.sung_midi, strict=True)
        notes = [note._replace(midi=midi) for note, midi in pairs]
    return describe_singing(sample_pitch(song.melody), notes)[0]


def main(data_directory):
    for name, load_tracks in {"vocadito": load_vocadito, "adc2004": load_adc2004}.items():
        tracks = load_tracks(Path(data_directory, name))
        references = pd.DataFrame([describe_labels(track.load()) for track in tracks])
        estimates = sepmelody.analyze([track.files[0] for track in tracks])
        errors = estimates[references.columns].astype(float) - references
        errors["tuning_cents"] = (errors["tuning_cents"] + 50) % 100 - 50
        summary = {
            "median reference": references.median(),
            "median |error|": np.abs(errors).median(),
            "max |error|": np.abs(errors).max(),
            "recordings": errors.count(),
        }
        print(name, pd.DataFrame(summary).round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
