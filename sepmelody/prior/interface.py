"""The pitch prior protocol, and the encoding of a known pitch as a prior."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sepmelody.dsp.clips import Clips, pitch_axis
from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.errors import SettingsError

_PITCH_DEVIATION = 0.22  # in semitones


class Guess(NamedTuple):
    """A pitch prior's output: a pitch distribution, a vocal mask, or both."""

    pitch: Tensor | None = None  # (batch, pitches + 1, frames); the last row is the unvoiced state
    mask: Tensor | None = None  # (batch, bins, frames)
    evidence_limit: float | None = None  # bound, in nats, on EM's update of `pitch` for the melody
    treble: Tensor | None = None  # (batch, HIGH_BAND_COUNT, frames): the high-band mask

    @property
    def nu(self) -> Tensor:
        """``pitch``, which ``SourceFilter.guess`` derives from ``mask`` if it is None."""
        if self.pitch is None:
            raise SettingsError("The Guess has no pitch. Use SourceFilter.guess to derive it.")
        return self.pitch


class PitchPrior(Protocol):
    """Predicts on the frames of ``clips`` and the pitches of ``pitch_axis(clips.grid)``."""

    def __call__(self, clips: Clips) -> Guess: ...


def validate_prior_output(guess: object, clips: Clips) -> None:
    """Raise SettingsError unless ``guess`` is a Guess whose shapes match ``clips``."""
    if not isinstance(guess, Guess) or (guess.pitch is None and guess.mask is None):
        raise SettingsError("pitch_prior must return a Guess with a pitch, a mask or both.")
    row_counts = {"pitch": len(pitch_axis(clips.grid)) + 1, "mask": clips.grid.window // 2 + 1}
    for name, row_count in row_counts.items():
        value, shape = getattr(guess, name), (len(clips.audio), row_count, clips.frames)
        if value is not None and not (isinstance(value, Tensor) and value.shape == shape):
            raise SettingsError(
                f"pitch_prior must return a Guess whose {name} is a tensor of shape {shape}."
            )


def encode_pitch(f0_hz: Tensor, midi: Tensor) -> Tensor:
    """Encode ``f0_hz`` (..., frames) as narrow Gaussians on ``midi``: (..., frames, pitches + 1).

    An f0 of 0 selects the last, unvoiced state. NaN, or a pitch outside ``midi``, gives all zeros.
    """
    midi = midi.to(f0_hz.device)
    f0_midi = hz_to_midi(torch.where(f0_hz > 0, f0_hz, 1.0))[..., None]
    gaussians = (-0.5 * ((midi - f0_midi) / _PITCH_DEVIATION).square()).clamp_min(-60).softmax(-1)
    in_range = (f0_midi > midi[0]) & (f0_midi < midi[-1])
    return torch.cat([gaussians * in_range, (f0_hz == 0)[..., None]], -1)


def impose_pitch(pitch: Tensor, f0_hz: Tensor, midi: Tensor) -> Tensor:
    """Replace ``pitch`` (..., frames, pitches + 1) wherever ``f0_hz`` can be encoded."""
    encoded = encode_pitch(f0_hz, midi)
    return torch.where(encoded.sum(-1, keepdim=True) > 0, encoded, pitch)
