"""BSS Eval v3 and v4: least-squares projections onto delayed copies of the references."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from sepmelody.errors import AudioError
from sepmelody.metrics.separation import SILENT_DB, compute_ratio_db, dot
from sepmelody.types import Array
lazy from sepmelody.metrics.toeplitz import factorize_toeplitz, solve_toeplitz

V4_RATIOS = ("sdr", "isr", "sir", "sar")
_TAPS = 512
_FFT_SIZE = 8192
_HOP = _FFT_SIZE - _TAPS
_BATCH_LENGTH = 8 * _HOP  # the spectra of 8 blocks fit in a core's cache
# Regularizes bands in which the references have no energy. It must stay at rounding level: on
# lossy stems, 1e-13 already moves v4's SIR by 2 dB from museval's.
_RIDGE = 3e-16


class Correlator:
    """Accumulates ``c[i, j, lag] = sum_t rows[i, t] rows[j, t + lag]`` over a recording's chunks.

    ``i`` covers the first ``reference_count`` rows, and ``lag`` 512 samples. For so few lags,
    summing the cross-spectra of short blocks is faster than one long FFT.
    """

    def __init__(self, reference_count: int, row_count: int) -> None:
        self._history = np.zeros((reference_count, _TAPS))
        self._spectra = np.zeros((reference_count, row_count, _FFT_SIZE // 2 + 1), complex)

    def add_chunk(self, chunk: Array) -> None:
        """Add the next (rows, samples)."""
        reference_count = len(self._history)
        for start in range(0, chunk.shape[1], _BATCH_LENGTH):
            batch = chunk[:, start : start + _BATCH_LENGTH]
            row_count, length = batch.shape
            padded = np.zeros((row_count, _TAPS + -(-length // _HOP) * _HOP))
            references = padded[:reference_count]
            references[:, :_TAPS], padded[:, _TAPS : _TAPS + length] = self._history, batch
            self._history = references[:, length : length + _TAPS]
            delayed = fft.rfft(sliding_window_view(references, _FFT_SIZE, 1)[:, ::_HOP])
            current = fft.rfft(padded[:, _TAPS:].reshape(row_count, -1, _HOP), _FFT_SIZE)
            for block in range(current.shape[1]):  # faster than einsum
                for total, spectrum in zip(self._spectra, delayed[:, block].conj(), strict=True):
                    total += spectrum * current[:, block]

    def compute_correlations(self) -> Array:
        """Return ``c`` (references, rows, taps)."""
        return fft.irfft(self._spectra)[..., -_TAPS:]


class Projector:
    """Projects onto references, given their correlations (references, references, taps).

    The factors of the Gram matrices are cached, and serve every estimate of a track.
    """

    def __init__(self, autocorrelations: Array) -> None:
        self._autocorrelations = autocorrelations
        self._factors: dict[range, Array] = {}

    def project_onto(self, rows: range, correlations: Array) -> tuple[Array, Array]:
        """Return the filters (estimates, rows, taps), and each projection's energy (estimates).

        ``correlations`` (references, estimates, taps) covers all references, not only ``rows``.
        """
        targets = correlations[rows].transpose(1, 2, 0).reshape(correlations.shape[1], -1)
        if rows not in self._factors:
            self._factors[rows] = self._factorize_gram_matrix(rows)
        filters = solve_toeplitz(self._factors[rows], targets)
        by_row = filters.reshape(len(filters), _TAPS, len(rows)).transpose(0, 2, 1)
        return by_row, (filters * targets).sum(1)

    def _factorize_gram_matrix(self, rows: range) -> Array:
        """Ordered by delay and then by row, the Gram matrix is block Toeplitz."""
        blocks = self._autocorrelations[rows][:, rows]
        first_rows = blocks.transpose(1, 2, 0).reshape(len(rows), -1).copy()
        energies = first_rows.diagonal()
        ridge = np.diag(_RIDGE * (energies + _RIDGE * energies.max()) + 1e-100)
        while np.isfinite(ridge).all():
            first_rows[:, : len(rows)] += ridge
            if (factor := factorize_toeplitz(first_rows)) is not None:
                return factor
            ridge *= 4
        raise AudioError("The references have NaN or infinite samples.")


def bss_eval_sources(references: Array, estimates: Array) -> dict[str, Array]:
    """Return the SDR, SIR and SAR of mono estimates, as mir_eval does without permutation.

    ``references`` is (sources, samples) and ``estimates`` is (..., sources, samples). Several sets
    of estimates cost little more than one.
    """
    if not references.any(1).all():
        return {name: np.full(estimates.shape[:-1], np.nan) for name in ("sdr", "sir", "sar")}
    projector, correlations = correlate_signals(references, estimates)
    return compute_v3_ratios(projector, correlations, dot(estimates, estimates))


def correlate_signals(references: Array, estimates: Array) -> tuple[Projector, Array]:
    """Return the references' projector and their correlations with the estimates."""
    signals = [array.reshape(-1, array.shape[-1]) for array in (references, estimates)]
    reference_count = len(signals[0])
    correlator = Correlator(reference_count, sum(map(len, signals)))
    for start in range(0, references.shape[-1], _BATCH_LENGTH):
        correlator.add_chunk(np.vstack([x[:, start : start + _BATCH_LENGTH] for x in signals]))
    correlations = correlator.compute_correlations()
    return Projector(correlations[:, :reference_count]), correlations[:, reference_count:]


def compute_v3_ratios(projector: Projector, correlations: Array, energy: Array) -> dict[str, Array]:
    """Return :func:`bss_eval_sources` from correlations and the estimates' ``energy``.

    Every ratio needs only the energies of projections, so no projection is synthesized.
    """

    def project_energy(rows: range) -> Array:
        return projector.project_onto(rows, correlations)[1].reshape(energy.shape)

    sources = range(energy.shape[-1])
    explained = project_energy(sources)
    target = np.stack([project_energy(range(j, j + 1))[..., j] for j in sources], -1)
    return {
        "sdr": compute_ratio_db(target, energy - target),
        "sir": compute_ratio_db(target, explained - target),
        "sar": compute_ratio_db(explained, energy - explained),
    }


class WindowScorer:
    """Computes BSS Eval v4's ratios per window, with filters fitted to the whole track."""

    def __init__(
        self, projector: Projector, correlations: Array, source_count: int, window_length: int
    ) -> None:
        self._window_length = window_length
        self._fft_size = fft.next_fast_len(window_length + _TAPS - 1, real=True)
        self._ratios: list[Array] = []
        row_count = len(correlations)
        channel_count = row_count // source_count
        filters = projector.project_onto(range(row_count), correlations)[0]
        filters = filters.reshape(source_count, channel_count, row_count, _TAPS)
        self._joint_filters = fft.rfft(filters, self._fft_size)
        sources = [range(row, row + channel_count) for row in range(0, row_count, channel_count)]
        image_filters = [projector.project_onto(rows, correlations[:, rows])[0] for rows in sources]
        self._image_filters = fft.rfft(image_filters, self._fft_size)

    def add_chunk(self, references: Array, estimates: Array) -> None:
        """Score each complete window of the next (sources, channels, samples)."""
        for end in range(self._window_length, references.shape[-1] + 1, self._window_length):
            windows = [x[..., end - self._window_length : end] for x in (references, estimates)]
            unscored = ratios = np.full((len(V4_RATIOS), len(references)), np.nan)
            if windows[0].any((1, 2)).all():
                ratios = self._score_window(*windows)
            # museval treats a source as silent where its channels sum to zero.
            is_audible = all(window.sum(1).any(1).all() for window in windows)
            self._ratios.append(np.stack([ratios if is_audible else unscored, ratios]))

    @property
    def ratios(self) -> Array:
        """(2, ``V4_RATIOS``, sources, windows), under museval's rule and then the strict rule.

        museval gives NaN for a window with any silent reference or estimate. The strict rule does
        so only for a silent reference, so muting a difficult window cannot raise the median.
        """
        return np.stack(self._ratios, -1)

    def _score_window(self, references: Array, estimates: Array) -> Array:
        target = fft.rfft(references.astype(float), self._fft_size)
        actual = fft.rfft(estimates.astype(float), self._fft_size)
        image = _apply_filters(self._image_filters, target[:, None])
        explained = _apply_filters(self._joint_filters, target.reshape(-1, target.shape[-1]))
        signals = np.stack([self._compute_energies(x) for x in (target, image, explained)])
        errors = (actual - target, image - target, explained - image, actual - explained)
        noise = np.stack([self._compute_energies(error) for error in errors])
        ratios = compute_ratio_db(signals[[0, 0, 1, 2]], noise, min_ratio=0)
        ratios[2:, ~estimates.any((1, 2))] = SILENT_DB
        return ratios

    def _compute_energies(self, spectra: Array) -> Array:
        """Return each source's energy, by Parseval's theorem for one-sided spectra."""
        unpaired = spectra[..., [0] if self._fft_size % 2 else [0, -1]].real
        components = spectra.view(float)
        return (2 * dot(components, components) - dot(unpaired, unpaired)).sum(1)


def _apply_filters(filters: Array, spectra: Array) -> Array:
    """Multiply two (..., rows, bins) arrays and sum over rows. The loop is faster than einsum."""
    total = filters[..., 0, :] * spectra[..., 0, :]
    for row in range(1, filters.shape[-2]):
        total += filters[..., row, :] * spectra[..., row, :]
    return total
