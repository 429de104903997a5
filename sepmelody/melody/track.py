"""Melody decoding from a pitch posterior."""

import numpy as np
import torch
from torch import Tensor

from sepmelody.dsp.clips import pitch_axis
from sepmelody.dsp.hmm import viterbi
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.dsp.sequences import find_runs
from sepmelody.models.pruning import compute_centroid
from sepmelody.settings import ModelSettings
from sepmelody.types import Array, Melody

_FREE_INTERVAL = 1.5  # semitones per frame at no transition cost, to allow vibrato
_MAX_GLIDE_INTERVAL = 2.5  # semitones per frame; a larger interval is a note change
_MAX_PENALIZED_INTERVAL = 8.0  # the transition cost saturates here
_MAX_DECAY_S = 0.2  # a shorter run below the threshold at the edge of a note stays unvoiced
_EMISSION_FLOOR = 1e-5  # lets the path cross unvoiced frames and pruned pitches


def read_melody_from(posterior: Tensor, settings: ModelSettings) -> Melody:
    """Decode one clip's ``posterior`` (pitches + 1, frames), whose last row is the unvoiced state.

    Viterbi decoding selects a path on the pitch grid, and the local centroid of the posterior
    refines it. The confidence is the posterior mass within 2/3 of a semitone of the path.
    """
    pitched = posterior[:-1].float().cpu()
    grid_midi = pitch_axis(settings)
    interval = (grid_midi - grid_midi[:, None]).abs()
    cost = settings.leap_cost * (interval - _FREE_INTERVAL).clamp(0, _MAX_PENALIZED_INTERVAL)
    path = torch.from_numpy(viterbi((pitched.T + _EMISSION_FLOOR).log().numpy(), -cost.numpy()))
    radius = max(round(settings.steps_per_semitone * 2 / 3), 1)
    steps = compute_centroid(pitched, path[None], 2 * radius)[0]
    midi = (grid_midi[0] + steps.double() / settings.steps_per_semitone).numpy()
    near_path = (torch.arange(len(grid_midi))[:, None] - path).abs() <= radius
    confidence = (pitched * near_path).sum(0).clamp(0, 1).double().numpy()
    times = np.arange(len(path)) * settings.hop / settings.sample_rate
    voiced = _detect_voicing(pitched.sum(0).numpy(), confidence, midi, settings)
    return Melody(times, midi_to_hz(_sharpen_pitch(midi, settings.sharpening)), voiced, confidence)


def _sharpen_pitch(midi: Array, amount: float) -> Array:
    """Subtract ``amount`` times the second difference, except at note changes.

    This restores the depth of a fast vibrato, which the analysis window attenuates.
    """
    intervals = np.diff(midi, prepend=midi[0], append=midi[-1])
    is_glide = np.abs(intervals) < _MAX_GLIDE_INTERVAL
    return midi - amount * np.diff(intervals) * (is_glide[1:] & is_glide[:-1])


def _detect_voicing(
    probability: Array, confidence: Array, midi: Array, settings: ModelSettings
) -> Array:
    """Threshold the voicing ``probability``, with hysteresis inside steady, confident notes.

    The probability decays during a note without vibrato, which resembles an instrument.
    """
    voiced = probability > settings.voicing_threshold
    steady = (np.abs(np.diff(midi, prepend=0)) < 1) & (confidence > 0.8 * probability)
    max_decay = _MAX_DECAY_S * settings.frame_rate
    for start, stop in find_runs(steady & (probability > settings.held_threshold)):
        if probability[start:stop].max() > (1 + settings.voicing_threshold) / 2:
            for first, last in find_runs(~voiced[start:stop]) + start:
                voiced[first:last] = last - first >= max_decay or (start < first and last < stop)
    return voiced
