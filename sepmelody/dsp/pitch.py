"""Conversions between Hz and MIDI numbers, for floats, arrays and tensors."""

from typing import Any

import numpy as np
lazy from torch import Tensor


def midi_to_hz[Pitch: (float, np.ndarray[Any, Any], Tensor)](midi: Pitch) -> Pitch:
    return 440.0 * 2.0 ** ((midi - 69.0) / 12.0)


def hz_to_midi[Pitch: (float, np.ndarray[Any, Any], Tensor)](hz: Pitch) -> Pitch:
    ratio: Any = hz / 440.0
    octaves = ratio.log2() if hasattr(ratio, "log2") else np.log2(ratio)
    return 69.0 + 12.0 * octaves
