import numpy as np
import pytest
import torch

from sepmelody import Audio, SourceFilter
from sepmelody.dsp.high_band import (
    HIGH_BAND_COUNT,
    compute_high_band_features,
    compute_high_band_spectra,
)
from sepmelody.metrics.separation import compute_sdr
from sepmelody.separation.band_split import merge_bands, split_bands

SAMPLE_RATES = [22_050, 32_000, 44_056, 44_100, 96_000]
GRID = SourceFilter()


def generate_sinusoids(sample_rate, *frequencies_hz, duration_s=1):
    times_s = torch.arange(duration_s * sample_rate, dtype=torch.float64) / sample_rate
    signal = sum(torch.sin(2 * torch.pi * hz * times_s) for hz in frequencies_hz)
    return (signal * torch.hann_window(len(times_s)))[None].float()


@pytest.mark.parametrize("sample_rate", SAMPLE_RATES)
def test_low_and_high_bands_sum_to_the_mixture(sample_rate):
    mixture = generate_sinusoids(sample_rate, 300, 7000, 7500, 7800, 8100, 10_000)
    bands = split_bands(Audio(mixture, sample_rate), GRID, with_high_band=True)
    merged = merge_bands(bands, bands.low_band, torch.ones(HIGH_BAND_COUNT, 51), GRID, spatial=True)
    assert compute_sdr(mixture.numpy(), merged.numpy()) > 40  # 1% error at the crossover


def test_high_band_mask_is_aligned_in_time_and_frequency():
    sample_rate = 44_056  # 20 ms is not an integer number of samples
    mask = torch.zeros(HIGH_BAND_COUNT, 3001)
    mask[16:, 1500:] = 1
    mixture = generate_sinusoids(sample_rate, 9000, 13_000, 19_000, duration_s=60)
    bands = split_bands(Audio(mixture, sample_rate), GRID, with_high_band=True)
    vocals = merge_bands(bands, 0 * bands.low_band, mask, GRID, spatial=True).numpy()
    expected = generate_sinusoids(sample_rate, 13_000, 19_000, duration_s=60).numpy()
    assert np.abs(vocals[:, : int(29.95 * sample_rate)]).max() < 1e-4
    assert compute_sdr(*(x[:, int(30.03 * sample_rate) :] for x in (expected, vocals))) > 40


@pytest.mark.parametrize("sample_rate", SAMPLE_RATES)
def test_spatial_filter_separates_a_sibilant_from_an_overlapping_cymbal(sample_rate):
    sample_count, rng = 3 * sample_rate, torch.Generator().manual_seed(0)
    noise = torch.fft.rfft(torch.randn(2, 1, sample_count, generator=rng))
    hz = torch.fft.rfftfreq(sample_count, 1 / sample_rate)
    times_s = torch.arange(sample_count) / sample_rate
    sibilant, cymbal = torch.fft.irfft(noise * ((hz > 9000) & (hz < 10_500)), sample_count)
    vocals = (sibilant * (times_s < 2)).expand(2, -1)
    mixture = vocals + cymbal * (times_s > 1) * torch.tensor([[1.4], [0.0]])
    mask = torch.tensor([0.99, 0.5, 0.01]).repeat_interleave(50).expand(HIGH_BAND_COUNT, -1)

    def measure_sdr(spatial):
        bands = split_bands(Audio(mixture, sample_rate), GRID, with_high_band=True)
        estimate = merge_bands(bands, 0 * bands.low_band, mask, GRID, spatial=spatial)
        return compute_sdr(vocals.numpy(), estimate.numpy())

    assert measure_sdr(spatial=False) == pytest.approx(6, abs=0.5)
    assert measure_sdr(spatial=True) > 12


@pytest.mark.parametrize("sample_rate", SAMPLE_RATES)
def test_high_band_features_are_independent_of_the_sample_rate(sample_rate):
    def measure_powers(sample_rate):
        left = generate_sinusoids(sample_rate, 9000)
        spectra = compute_high_band_spectra(torch.stack([left, 0.5 * left], 1), sample_rate)
        return compute_high_band_features(spectra, sample_rate)[0, 25].sum(0)

    mean, side, pan = powers = measure_powers(sample_rate)
    assert (side / mean, pan / mean) == pytest.approx((0.1, 0.6), rel=1e-3)
    torch.testing.assert_close(powers, measure_powers(48_000), rtol=0.01, atol=0)
