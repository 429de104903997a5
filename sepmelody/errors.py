"""Exception classes and error formatting. Each message names the input and the cause."""

import re
import traceback
from pathlib import Path

lazy import torch

# cuBLAS, cuDNN, cuFFT and cuSOLVER allocate outside torch's pool and raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"ALLOC(ATION)?_FAILED|CUDA error: out of memory|can't allocate memory")


class SepmelodyError(Exception):
    """Base class of the errors that a user can correct."""


class SettingsError(SepmelodyError, ValueError):
    """A setting is invalid, or requires a device or package that is unavailable."""


class AudioError(SepmelodyError, ValueError):
    """Audio is corrupt, malformed or exceeds a size limit."""


class NotMediaError(AudioError):
    """A file cannot be opened as a media file with an audio stream."""


class MicrophoneError(SepmelodyError):
    """No input device is available, or it delivers no signal."""


class AnnotationError(SepmelodyError, ValueError):
    """An annotation, such as vocal segments or a pitch track, is malformed."""


class UnusableQueryError(SepmelodyError, ValueError):
    """A search query is readable, but has too little content to match."""


class DatasetError(SepmelodyError):
    """A directory does not have the layout that a dataset requires."""


class FormatError(SepmelodyError):
    """A stored weights file, checkpoint, result or index cannot be read."""


class OutputError(SepmelodyError):
    """An output file cannot be written."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether ``error`` is an allocation failure on the host or on a device."""
    if isinstance(error, RuntimeError):
        return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


def format_error(path: object, error: BaseException) -> str:
    """Return the message of ``error``, prefixed with ``path`` unless it already includes it."""
    if f"{path}: " in str(error):
        return str(error)
    return f"{path}: {getattr(error, 'strerror', None) or str(error) or 'out of memory'}"


def describe_failure(path: Path, error: Exception) -> str:
    """Format an error on ``path``. An unexpected exception includes its type and source line."""
    if isinstance(error, SepmelodyError | OSError) or is_out_of_memory(error):
        return format_error(path, error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{path}: {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
