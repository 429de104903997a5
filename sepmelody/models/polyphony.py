"""EM for several simultaneous source-filter voices. docs/voices.md has the equations.

Spectrograms here are (frames, bins) magnitudes of one clip, at ``FRAME_RATE`` frames per second.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.dsp.hmm import viterbi
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.models.bases import HannBumps, source_spectra
from sepmelody.settings import check_ranges

FRAME_RATE = 50
PITCH_GRID = torch.arange(33 * 8, 90 * 8 + 1) / 8  # MIDI numbers from A1 to F#6

_FLOOR = 1e-12
_PITCH_DEVIATION = 0.15  # semitones, of the prior around a supplied pitch
_BROAD_DEVIATION, _BROAD_WEIGHT = 0.7, 0.3  # the prior's component for mistuned, mistimed parts
_TIMING_FRAMES = 4
_SALIENCE_MAX_HZ, _SALIENCE_DECAY = 4000, 0.2
_REVERB_GAIN, _REVERB_DECAY, _REVERB_FRAMES = 0.6, 0.9, 14
_MAX_INTERVAL, _UNISON_TOLERANCE = 17, 1.2  # semitones from the lead
_LEAP_COST, _VOICING_COST = 0.1, 0.3  # in units of salience
_NOTE_CHANGE = 1.5  # semitones between consecutive frames


@dataclass(frozen=True, kw_only=True)
class VoiceSettings:
    """The settings of the multi-voice model."""

    window_s: float = 0.112
    max_hz: float = 5000.0  # higher bins get the mean mask of the top third of this range
    filters: int = 14  # per voice
    iterations: int = 4
    tau: float = 70.0  # weight of a frame's normalized log likelihood against the pitch prior
    wiener_exponent: float = 2.0
    threshold: float = 0.05  # the minimum salience of a backing voice

    def __post_init__(self) -> None:
        check_ranges(self, window_s=(0.05, 0.5), max_hz=(1000, 20_000), filters=(2, 256))
        check_ranges(self, iterations=(1, 1e4), tau=(0, 1e4), wiener_exponent=(0.1, 10))
        check_ranges(self, threshold=(0, 1))


class VoiceFit(NamedTuple):
    """The result of :func:`fit_voices`."""

    envelopes: Tensor  # (voices, frames, bins)
    harmonics: Tensor  # (voices, frames, bins): the envelopes times the expected source spectra
    noise: Tensor  # (frames, bins): consonants, breath and accompaniment leakage
    posterior: Tensor  # (voices, frames, pitches), on PITCH_GRID
    voiced: Tensor  # (voices, frames)

    @property
    def midi(self) -> Tensor:
        """The posterior mean pitch (voices, frames)."""
        return self.posterior @ PITCH_GRID.to(self.posterior)


def fit_voices(
    magnitudes: Tensor, hz: Tensor, midi: Tensor, settings: VoiceSettings = VoiceSettings()
) -> VoiceFit:
    """Fit one voice per row of the approximate pitches ``midi`` (voices, frames), NaN in rests.

    With ``Y = magnitudes``, ``T = sum_v S_v + U`` and ``S_v = (u_v B) (gamma_v E)``::

        Z_v = Y S_v / T
        gamma_v  is proportional to  nu_v exp(tau sum_f Z_v log(E / sum_f (u_v B) E) / sum_f Y)
        u_v <- u_v ((Y / T) (gamma_v E)) B^T / ((gamma_v E) B^T)
    """
    sources = _build_sources(len(hz), float(hz[1])).to(magnitudes)
    basis, noise_basis = HannBumps(settings.filters)(hz).T, HannBumps(6, warp=1)(hz).T
    prior, activity = _build_pitch_prior(midi)
    gains = 2 * activity[..., None] * _average_bands(magnitudes, basis)
    noise_gains = 0.1 * _average_bands(magnitudes, noise_basis)
    weights = settings.tau / magnitudes.sum(-1, keepdim=True)
    posterior, excitation = prior, prior @ sources
    for iteration in range(settings.iterations):
        envelopes, noise = gains @ basis, noise_gains @ noise_basis + _FLOOR
        if iteration:  # the first iteration fits the gains to the prior
            harmonics = envelopes * excitation
            counts = harmonics * (weights * magnitudes / (harmonics.sum(0) + noise))
            log_totals = (envelopes @ sources.T + _FLOOR).log()
            log_likelihood = counts @ sources.log().T - counts.sum(-1, keepdim=True) * log_totals
            posterior = (prior.log() + log_likelihood).softmax(-1)
            posterior = posterior * (posterior > 1e-8)  # subnormal numbers are slow
            excitation = posterior @ sources
        ratio = magnitudes / ((envelopes * excitation).sum(0) + noise)
        # Pooling both sums over adjacent frames stabilizes the gains of overlapping harmonics.
        numerator = _smooth_frames(gains * ((ratio * excitation) @ basis.T))
        denominator = _smooth_frames(excitation @ basis.T) + _FLOOR
        gains = numerator / denominator * activity[..., None] ** 0.25
        noise_gains = noise_gains * _average_bands(ratio, noise_basis)
    envelopes, noise = gains @ basis, noise_gains @ noise_basis + _FLOOR
    return VoiceFit(envelopes, envelopes * excitation, noise, posterior, ~midi.isnan())


def fit_lead_and_backing(
    magnitudes: Tensor, hz: Tensor, lead_midi: Tensor, settings: VoiceSettings = VoiceSettings()
) -> VoiceFit:
    """Find a second voice in the residual of the lead, and fit both. The louder one is first."""
    lead = fit_voices(magnitudes, hz, lead_midi[None], settings)
    backing_midi = _track_second_pitch(magnitudes, hz, lead, settings.threshold)
    return _order_by_level(
        fit_voices(magnitudes, hz, torch.stack([lead_midi, backing_midi]), settings)
    )


def compute_voice_masks(fit: VoiceFit, noise_weights: Tensor, exponent: float) -> Tensor:
    """Return Wiener masks (voices, frames, bins) that sum to 1.

    The noise is divided in proportion to each envelope, plus ``noise_weights`` (voices, frames)
    times the noise itself. Those weights decide where no voice has a pitch.
    """
    weights = fit.envelopes + noise_weights[..., None] * fit.noise
    variances = fit.harmonics + fit.noise * (weights / weights.sum(0))
    powers = (variances / variances.amax(0)) ** exponent
    return powers / powers.sum(0)


@lru_cache(maxsize=4)
def _build_sources(bin_count: int, bin_hz: float) -> Tensor:
    """Return the magnitudes ``E`` (pitches, bins) of flat combs; the filters model the tilt."""
    f0_hz, hz = midi_to_hz(PITCH_GRID), torch.arange(bin_count) * bin_hz
    power = source_spectra(f0_hz, hz, lambda h, _: torch.ones_like(h), spread=0.003, breath=1e-4)
    return power.T.sqrt().contiguous()


def _build_pitch_prior(midi: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``nu`` (voices, frames, pitches), and the prior activity (voices, frames)."""
    voiced, grid = ~midi.isnan(), PITCH_GRID.to(midi)
    distance = grid - midi.nan_to_num().clamp(grid[0], grid[-1])[..., None]
    narrow, broad = (
        (-0.5 * (distance / deviation).square()).clamp_min(-30).softmax(-1) * voiced[..., None]
        for deviation in (_PITCH_DEVIATION, _BROAD_DEVIATION)
    )
    broad = _average_frames(broad, _TIMING_FRAMES)
    prior = torch.lerp(narrow, broad, _BROAD_WEIGHT) + _FLOOR
    return prior / prior.sum(-1, keepdim=True), torch.where(voiced, 1, broad.sum(-1))


def _average_bands(values: Tensor, basis: Tensor) -> Tensor:
    return values @ basis.T / (basis.sum(1) + _FLOOR)


def _average_frames(values: Tensor, radius: int) -> Tensor:
    """Return the zero-padded moving average of (voices, frames, features) over time."""
    padded = pad(values, (0, 0, radius, radius))
    return padded.unfold(1, 2 * radius + 1, 1).mean(-1)


def _smooth_frames(values: Tensor) -> Tensor:
    return torch.lerp(values, _average_frames(values, 1), 0.7)


def _track_second_pitch(magnitudes: Tensor, hz: Tensor, lead: VoiceFit, threshold: float) -> Tensor:
    """Return the Viterbi path (frames) through the harmonic salience of the lead's residual."""
    used = hz < _SALIENCE_MAX_HZ
    magnitudes, harmonics, hz = magnitudes[:, used], lead.harmonics[0][:, used], hz[used]
    reverb = torch.zeros_like(harmonics)  # the decay of the lead's notes is not a second voice
    for lag in range(2, _REVERB_FRAMES):
        delayed = _REVERB_GAIN * _REVERB_DECAY**lag * harmonics[:-lag]
        reverb[lag:] = torch.maximum(reverb[lag:], delayed)
    grid = PITCH_GRID[::2].to(hz)
    level = magnitudes @ (hz / 300).clamp_min(1) ** -_SALIENCE_DECAY
    salience = (magnitudes - harmonics - reverb).relu() @ _build_salience_templates(grid, hz).T
    salience = salience / (level + 0.2 * level.mean())[:, None]

    # At a unison or an octave, every harmonic of one voice coincides with one of the other.
    interval = (grid - lead.midi[0][:, None]).abs()
    is_distinct = (((interval + 6) % 12 - 6).abs() > _UNISON_TOLERANCE) & (interval < _MAX_INTERVAL)
    emission = pad(salience * is_distinct * lead.voiced[0][:, None], (0, 1), value=threshold)
    costs = _LEAP_COST * ((grid - grid[:, None]).abs() - 0.4).clamp(0, 4)
    costs = pad(costs, (0, 1, 0, 1), value=_VOICING_COST)
    costs[-1, -1] = 0
    path = viterbi(emission.cpu().numpy(), -costs.cpu().numpy())
    return pad(grid, (0, 1), value=torch.nan)[torch.from_numpy(path).to(hz.device)]


def _build_salience_templates(midi: Tensor, hz: Tensor) -> Tensor:
    """Return (pitches, bins): positive at the harmonics, and negative halfway between them."""
    f0_hz = midi_to_hz(midi)[:, None]
    width_hz = torch.hypot(0.8 * hz[1], 0.008 * hz)
    peaks, troughs = (
        (-0.5 * ((hz - harmonic * f0_hz) / width_hz).square().clamp_max(60)).exp()
        * harmonic.clamp_min(1) ** -_SALIENCE_DECAY
        for harmonic in ((hz / f0_hz).round().clamp_min(1), (hz / f0_hz).floor() + 0.5)
    )
    return peaks - troughs


def _order_by_level(fit: VoiceFit) -> VoiceFit:
    """Swap two voices in each interval of continuous pitches in which the second is louder."""
    midi, both_voiced = fit.midi, fit.voiced.all(0)
    is_boundary = midi.diff(prepend=midi[:, :1]).abs().amax(0) > _NOTE_CHANGE
    intervals = (is_boundary | (both_voiced != both_voiced.roll(1))).cumsum(0).cpu().numpy()
    excess = (fit.harmonics[1] - fit.harmonics[0]).sum(-1).cpu().numpy()
    is_louder = torch.from_numpy(np.bincount(intervals, excess)[intervals] > 0)
    swap = (is_louder.to(midi.device) & both_voiced)[:, None]
    envelopes, harmonics, posterior = (
        torch.where(swap, x.flip(0), x) for x in (fit.envelopes, fit.harmonics, fit.posterior)
    )
    return fit._replace(envelopes=envelopes, harmonics=harmonics, posterior=posterior)
