"""A pitch prior without weights: harmonic summation after suppression of steady partials."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.dsp.autograd import safe_power
from sepmelody.dsp.clips import Clips, frequencies, pitch_axis
from sepmelody.dsp.hmm import forward_backward
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.dsp.stft import compute_power, istft, make_length_mask, stft
from sepmelody.models import Leaps
from sepmelody.prior.interface import Guess
from sepmelody.settings import check_ranges

_MAX_HZ = 4000  # of the summed harmonics
_HIGH_PASS_HZ = 150  # cutoff of the filter that attenuates the bass
_WINDOW_S = 0.08
_MEDIAN_BINS = 7  # wider than a steady partial, and narrower than a vocal one
_COMPRESSION = 0.9
_LOBE_BINS = 0.6
_SPREAD = 0.008  # relative to a harmonic's frequency
_MIN_SALIENCE_RATIO = 0.1  # of the mixture's, so that mask leakage stays unvoiced


@dataclass(frozen=True)
class HarmonicPrior:
    """Tracks the most salient frequency-modulated harmonic series.

    It cannot distinguish vocals from a saxophone or a violin, and always detects a melody.
    """

    steady_s: float = 0.256  # partials that are stationary for this long are suppressed
    decay: float = 0.7  # harmonic h has the weight h ** -decay
    threshold: float = 0.5  # salience of the unvoiced state; the mean frame maximum is 1
    sharpness: float = 6.0  # nats per unit of salience
    evidence_limit: float | None = 1.0  # see `Guess.evidence_limit`

    def __post_init__(self) -> None:
        check_ranges(self, steady_s=(0.02, 4), decay=(0, 4), threshold=(0, 10), sharpness=(0, 1e3))

    def __call__(self, clips: Clips) -> Guess:
        rate = clips.grid.sample_rate
        window_length = 2 * round(_WINDOW_S * rate / 2)
        spectra = stft(
            _suppress_steady_partials(clips, self.steady_s), window_length, clips.grid.hop
        )
        hz = torch.arange(window_length // 2 + 1) * rate / window_length
        salience = self._compute_salience(clips, compute_power(spectra).sum(1), hz)
        return Guess(self._smooth_pitch(clips, salience, 0.0), evidence_limit=self.evidence_limit)

    def estimate_pitch(self, clips: Clips, mask: Tensor) -> Tensor:
        """Return ``nu`` (batch, pitches + 1, frames) for the mixture filtered by ``mask``."""
        hz = frequencies(clips.grid)
        floor = _MIN_SALIENCE_RATIO * _compute_mean_peak(
            self._compute_salience(clips, clips.power, hz), clips
        )
        return self._smooth_pitch(
            clips, self._compute_salience(clips, clips.power * mask.square(), hz), floor
        )

    def _compute_salience(self, clips: Clips, power: Tensor, hz: Tensor) -> Tensor:
        """Return (batch, frames, pitches) for ``power`` (batch, bins, frames) at ``hz`` (bins).

        It is the sum of the magnitudes at a pitch's harmonics, minus those halfway between them.
        """
        hz = hz[hz < _MAX_HZ]
        f0 = midi_to_hz(pitch_axis(clips.grid))[:, None]
        width = torch.hypot(_LOBE_BINS * hz[1], _SPREAD * hz)

        def build_comb(harmonic: Tensor) -> Tensor:
            distance = ((hz - harmonic * f0) / width).square().clamp_max(60)
            return (-0.5 * distance).exp() / width * harmonic.clamp_min(1) ** -self.decay

        templates = build_comb((hz / f0).round().clamp_min(1)) - build_comb((hz / f0).floor() + 0.5)
        templates *= (hz**2 / (hz**2 + _HIGH_PASS_HZ**2)) ** _COMPRESSION
        magnitudes = safe_power(power[:, : len(hz)].mT, _COMPRESSION / 2)
        return (magnitudes @ templates.T.to(power)).clamp_min(0)

    def _smooth_pitch(self, clips: Clips, salience: Tensor, floor: Tensor | float) -> Tensor:
        relative = salience / (_compute_mean_peak(salience, clips) + floor + 1e-20)
        emission = self.sharpness * pad(relative, (0, 1), value=self.threshold)
        transitions = Leaps().build_transition_matrix(pitch_axis(clips.grid).to(salience))
        return forward_backward(emission, transitions[None], clips.valid)[0].mT


def _compute_mean_peak(salience: Tensor, clips: Clips) -> Tensor:
    """Return (batch, 1, 1): the mean, over audible frames, of the maximum salience."""
    total = (salience.amax(-1) * clips.audible).sum(-1)
    return (total / clips.audible.sum(-1).clamp_min(1))[:, None, None]


def _suppress_steady_partials(clips: Clips, window_s: float) -> Tensor:
    """Return the audio (batch, channels, samples) with its narrow spectral peaks attenuated.

    Under a long window, an instrument's partial is narrow, while a vocal partial spreads over many
    bins (Tachibana et al., 2014). Each magnitude is therefore clipped to the local median.
    """
    hop = round(window_s * clips.grid.sample_rate / 4)
    length = clips.audio.shape[-1]
    spectra = stft(clips.audio, 4 * hop, hop)
    magnitude = safe_power(compute_power(spectra.mT).sum(1), 0.5)
    padded = pad(magnitude, (_MEDIAN_BINS // 2, _MEDIAN_BINS // 2), mode="replicate")
    median = padded.unfold(-1, _MEDIAN_BINS, 1).median(-1).values
    gain = (median / (magnitude + 1e-20)).clamp_max(1).mT[:, None]
    valid = make_length_mask(clips.lengths // hop + 1, spectra.shape[-1])[:, None]
    return (
        istft(spectra * gain, hop, length, valid) * make_length_mask(clips.lengths, length)[:, None]
    )
