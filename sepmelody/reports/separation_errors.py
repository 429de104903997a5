"""The plot of one estimated stem against its reference."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from torch.nn.functional import adaptive_avg_pool1d, pad

from sepmelody.dsp.resample import resample
from sepmelody.dsp.stft import stft
from sepmelody.errors import AudioError, SettingsError
from sepmelody.io.decode import load
from sepmelody.metrics.separation import compute_energy, compute_sdr
from sepmelody.types import Array, Audio, PathName

_MAX_DURATION_DIFFERENCE_S = 0.2
_STFT_WINDOW_S = 0.05
_MAX_COLUMN_COUNT = 1500
_DYNAMIC_RANGE_DB = 80
_SILENCE_RATIO = 1e-6  # of the highest power of a window; reverb tails would dominate the axis
_MIN_HZ = 55


def plot_separation(
    reference: Audio | PathName,
    estimate: Audio | PathName,
    *,
    window_s: float = 1.0,
    axes: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """Plot the SDR over time, and spectrograms of what ``estimate`` missed and of what leaked in.

    The SDR is the plain one of each ``window_s``, with a gap where ``reference`` is 60 dB below
    its loudest window. With the STFTs R of ``reference`` and E of ``estimate``, the plots show::

        missed = max(|R| - |E|, 0)        leaked = max(|E| - |R|, 0)

    in dB relative to the peak of R, so an error of phase alone lowers only the SDR. Draw on three
    ``axes``, or on new ones, and return them.
    """
    reference, estimate = _load_pair(reference, estimate)
    if not 1 <= window_s * reference.sample_rate < np.inf:
        raise SettingsError(f"window_s is {window_s!r}. Use a duration of at least one sample.")
    if axes is None:
        axes = list(pyplot.subplots(3, figsize=(11, 7), sharex=True, layout="constrained")[1])
    elif len(axes) != 3:
        raise SettingsError(f"axes has {len(axes)} items. Pass 3: for SDR, missed and leaked.")
    _plot_sdr(axes[0], reference, estimate, round(window_s * reference.sample_rate))
    errors_db = _compute_error_spectrograms(reference, estimate)
    _, bin_count, column_count = errors_db.shape
    times = np.linspace(0, reference.duration, column_count + 1)
    edges_hz = (np.arange(bin_count) + 0.5) * reference.sample_rate / 2 / (bin_count - 1)
    titles = "Missed: weaker than in the reference", "Leaked: stronger than in the reference"
    for ax, title, error_db in zip(axes[1:], titles, errors_db, strict=True):
        limits = (-_DYNAMIC_RANGE_DB, 0)
        mesh = ax.pcolormesh(
            times, edges_hz, error_db[1:], clim=limits, cmap="magma", rasterized=True
        )
        ax.set(title=title, yscale="log", ylim=(_MIN_HZ, edges_hz[-1]), ylabel="Frequency (Hz)")
        ax.yaxis.set_major_formatter("{x:g}")
    axes[2].set_xlabel("Time (s)")
    axes[2].figure.colorbar(
        mesh, ax=list(axes[1:]), pad=0.01, label="dB, from the reference's peak"
    )
    return axes


def _load_pair(reference: Audio | PathName, estimate: Audio | PathName) -> tuple[Audio, Audio]:
    """Return both on the CPU with the reference's rate and length, in mono if channels differ."""
    reference, estimate = _load_stem("reference", reference), _load_stem("estimate", estimate)
    if abs(reference.duration - estimate.duration) > _MAX_DURATION_DIFFERENCE_S:
        raise AudioError(
            f"estimate lasts {estimate.duration:.2f} s and reference {reference.duration:.2f} s. "
            f"They must match within {_MAX_DURATION_DIFFERENCE_S} s."
        )
    if not reference.samples.any():
        raise AudioError("reference is silent, so the SDR is undefined.")
    rate, expected = reference.sample_rate, reference.samples
    actual = resample(estimate, rate).samples
    actual = pad(actual, (0, expected.shape[-1] - actual.shape[-1]))
    if len(expected) != len(actual):
        expected, actual = expected.mean(0), actual.mean(0)
    return Audio(expected, rate), Audio(actual, rate)


def _load_stem(parameter: str, stem: object) -> Audio:
    audio = load(stem) if isinstance(stem, str | PathLike) else stem
    if not isinstance(audio, Audio):
        raise AudioError(
            f"{parameter} is a {type(stem).__name__}. Pass a path, or an Audio like song.vocals."
        )
    if not audio.samples.isfinite().all():
        raise AudioError(f"{parameter} has NaN or infinite samples.")
    return Audio(audio.samples.detach().cpu().float(), audio.sample_rate)


def _plot_sdr(ax: Axes, reference: Audio, estimate: Audio, window_length: int) -> None:
    expected, actual = reference.numpy(), estimate.numpy()
    edges = np.append(np.arange(0, expected.shape[-1], window_length), expected.shape[-1])
    windows = [np.split(samples, edges[1:-1], -1) for samples in (expected, actual)]
    powers = np.array(list(map(compute_energy, windows[0]))) / np.diff(edges)
    sdrs_db = np.array(list(map(compute_sdr, *windows, strict=True)))
    sdrs_db[powers < _SILENCE_RATIO * powers.max()] = np.nan
    label = f"{window_length / reference.sample_rate:g} s windows"
    ax.stairs(sdrs_db, edges / reference.sample_rate, baseline=None, linewidth=1.5, label=label)
    total_db = compute_sdr(expected, actual)
    ax.axhline(total_db, color="#777777", linestyle="--", label=f"whole track: {total_db:.1f} dB")
    ax.set(xlim=(0, reference.duration), ylabel="SDR (dB)")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)


def _compute_error_spectrograms(reference: Audio, estimate: Audio) -> Array:
    """Return the missed and the leaked power (2, bins, columns) in dB, summed over channels."""
    window_length = 2 ** round(np.log2(_STFT_WINDOW_S * reference.sample_rate))
    powers = []
    for pair in zip(reference.samples, estimate.samples, strict=True):
        expected, actual = (stft(x, window_length, window_length // 4).abs() for x in pair)
        column_count = min(expected.shape[-1], _MAX_COLUMN_COUNT)
        magnitudes = (expected, (expected - actual).relu_(), (actual - expected).relu_())
        powers.append(
            torch.stack([adaptive_avg_pool1d(x.square_(), column_count) for x in magnitudes])
        )
    power = torch.stack(powers).sum(0)
    return np.asarray(10 * (power[1:] / power[0].max()).clamp_min(1e-20).log10())
