"""Singing voice separation, melody extraction, transcription and search.

The public names are imported lazily, so importing the package does not import torch.
"""

lazy from sepmelody.api import extract_melody, separate, separate_many
lazy from sepmelody.datasets.synthetic import example
lazy from sepmelody.errors import SepmelodyError
lazy from sepmelody.evaluation.evaluate import evaluate
lazy from sepmelody.evaluation.results import load_results
lazy from sepmelody.io.decode import load
lazy from sepmelody.pipeline.voice_splitting import split_vocals
lazy from sepmelody.retrieval.index import SongIndex
lazy from sepmelody.separation.baselines import Karaoke
lazy from sepmelody.separation.external import ExternalCommand
lazy from sepmelody.separation.interface import Estimate, Needs
lazy from sepmelody.separation.result import Separation
lazy from sepmelody.separation.source_filter import SourceFilter
lazy from sepmelody.sweeps.sweep import benchmark
lazy from sepmelody.transcription.api import transcribe
lazy from sepmelody.transcription.corpus import analyze
lazy from sepmelody.transcription.corrections.directory import engrave, load_transcription
lazy from sepmelody.types import Audio, Melody

__version__ = "0.2.0"

__all__ = [
    "Audio",
    "Estimate",
    "ExternalCommand",
    "Karaoke",
    "Melody",
    "Needs",
    "Separation",
    "SepmelodyError",
    "SongIndex",
    "SourceFilter",
    "analyze",
    "benchmark",
    "engrave",
    "evaluate",
    "example",
    "extract_melody",
    "load",
    "load_results",
    "load_transcription",
    "separate",
    "separate_many",
    "split_vocals",
    "transcribe",
]
