"""Conversion between the model's grid and the native grid, on which the networks were trained."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.dsp.clips import Clips, frequencies, interpolate_axis, pitch_axis
from sepmelody.dsp.resample import resample_tensor
from sepmelody.prior.features import HOP, LOWEST_MIDI, SAMPLE_RATE, STEPS_PER_SEMITONE, WINDOW
from sepmelody.settings import GridSettings

_NATIVE_GRID = GridSettings(sample_rate=SAMPLE_RATE, window=WINDOW, hop=HOP)


def convert_to_native_grid(clips: Clips) -> Clips:
    """Return ``clips`` at the native sample rate, window and hop, or itself if they match."""
    grid = clips.grid
    if (grid.sample_rate, grid.window, grid.hop) == (SAMPLE_RATE, WINDOW, HOP):
        return clips
    audio = pad(resample_batch(clips.audio, grid.sample_rate, SAMPLE_RATE), (0, 1))
    native = Clips.of(audio, _NATIVE_GRID, clips.lengths * SAMPLE_RATE // grid.sample_rate)
    if clips.known_f0 is None:
        return native
    nearest = (torch.arange(native.frames) * clips.frame_rate / native.frame_rate).round()
    return replace(native, known_f0=interpolate_axis(clips.known_f0, nearest, -1))


def resample_batch(
    audio: Tensor, from_rate: int, to_rate: int, length: int | None = None
) -> Tensor:
    """Resample (batch, channels, samples), and trim or pad it to ``length`` if that is given."""
    rows = resample_tensor(audio.flatten(0, 1), from_rate, to_rate)
    resampled = rows.unflatten(0, audio.shape[:2])
    return resampled if length is None else pad(resampled, (0, length - resampled.shape[-1]))


def convert_frames(values: Tensor, source: Clips, target: Clips) -> Tensor:
    """Interpolate (batch, rows, frames) from the frames of ``source`` to those of ``target``."""
    if source is target:
        return values
    # Repeat each clip's last frame into its padding, to match the result for a single clip.
    last_frames = source.valid.sum(-1, keepdim=True) - 1
    indices = torch.arange(source.frames, device=values.device).minimum(last_frames)
    times = torch.arange(target.frames, dtype=torch.float64) / target.frame_rate
    return interpolate_axis(
        values.take_along_dim(indices[:, None], -1), times * source.frame_rate, -1
    )


def convert_spectrogram(values: Tensor, source: Clips, target: Clips) -> Tensor:
    """Interpolate (batch, bins, frames) from the grid of ``source`` to that of ``target``."""
    bins = frequencies(target.grid) / frequencies(source.grid)[1]
    return interpolate_axis(convert_frames(values, source, target), bins, -2)


def convert_pitches(pitch: Tensor, grid: GridSettings) -> Tensor:
    """Rebin (batch, pitches + 1, frames) to ``grid``. Mass outside its range becomes unvoiced."""
    steps = (pitch_axis(grid) - LOWEST_MIDI) * STEPS_PER_SEMITONE
    radius = 0.5 * STEPS_PER_SEMITONE / grid.steps_per_semitone
    if len(steps) == pitch.shape[-2] - 1 and abs(steps[0]) < 1e-3 and radius == 0.5:
        return pitch
    cdf = pad(pitch[..., :-1, :].double().cumsum(-2), (0, 0, 1, 0))
    lower, upper = (interpolate_axis(cdf, steps + 0.5 + edge, -2) for edge in (-radius, radius))
    mass = (upper - lower).clamp_min(0)
    return torch.cat([mass, (1 - mass.sum(-2, keepdim=True)).clamp_min(0)], -2).to(pitch.dtype)
