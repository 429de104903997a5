import numpy as np
import pytest
import torch

from sepmelody.dsp.stft import compute_power, stft
from sepmelody.models import KLGLOTT88, HannBumps, Rosenberg, multichannel_wiener, source_spectra
from sepmelody.models.wiener import apply_stereo_wiener, estimate_spatial_covariances

HARMONICS = torch.arange(1.0, 21)
FREQUENCIES_HZ = torch.fft.rfftfreq(1024, 1 / 16_000)


def compute_flow_derivative(source, time):
    if isinstance(source, KLGLOTT88):
        u = time / source.open_quotient
        return np.gradient(np.where(u < 1, u**2 - u**3, 0))
    rise = (1 - np.cos(np.pi * time / source.opening)) / 2
    fall = np.cos(np.pi / 2 * (time - source.opening) / source.closing)
    phases = [time < source.opening, time < source.opening + source.closing]
    return np.gradient(np.select(phases, [rise, fall]))


@pytest.mark.parametrize("source", [KLGLOTT88(), KLGLOTT88(0.6), Rosenberg()], ids=str)
def test_glottal_amplitudes_are_the_fourier_series_of_the_pulse(source):
    expected = np.abs(np.fft.rfft(compute_flow_derivative(source, np.arange(100_000) / 100_000)))[
        1:21
    ]
    actual = source(HARMONICS, torch.tensor([[200.0]])).numpy()
    np.testing.assert_allclose(actual / actual[0], expected / expected[0], rtol=5e-3)


def test_source_spectrum_matches_the_stft_of_a_harmonic_tone():
    f0, time = 233.0, torch.arange(16_000) / 16_000
    amplitudes = KLGLOTT88()(HARMONICS, torch.tensor([[f0]])).float()
    signal = amplitudes @ torch.sin(2 * torch.pi * f0 * HARMONICS[:, None] * time)
    expected = compute_power(stft(signal, 1024, 320))[:, 25]
    actual = source_spectra(torch.tensor([f0]), FREQUENCIES_HZ)[:, 0]
    assert torch.cosine_similarity(expected, actual, 0) > 0.995


def test_hann_basis_sums_to_one_in_every_bin():
    torch.testing.assert_close(HannBumps()(FREQUENCIES_HZ).sum(1), torch.ones(513))


def generate_sources(channel_count):
    rng = torch.Generator().manual_seed(0)
    mask = torch.rand(5, 300, generator=rng)
    vocals = torch.randn(1, 5, 300, generator=rng, dtype=torch.cfloat) * mask.sqrt()
    accompaniment = (
        torch.randn(channel_count, 5, 300, generator=rng, dtype=torch.cfloat) * (1 - mask).sqrt()
    )
    return vocals.expand(channel_count, -1, -1), accompaniment, mask


@pytest.mark.parametrize("channel_count", [2, 6])
def test_multichannel_wiener_matches_its_formula(channel_count):
    vocals, accompaniment, mask = generate_sources(channel_count)
    spectra = vocals + accompaniment
    x = spectra.permute(1, 2, 0)[..., None].cdouble()
    r_v, r_m = (r[:, None].cdouble() for r in estimate_spatial_covariances(spectra, mask))

    def compute_log_density(r):
        return -channel_count * (x.mH @ r.inverse() @ x).real[..., 0, 0].log() - r.det().real.log()

    shifted_mask = (
        mask.logit() + 0.3 * (compute_log_density(r_v) - compute_log_density(r_m))
    ).sigmoid()[..., None, None]
    expected = (
        shifted_mask * r_v @ torch.linalg.solve(shifted_mask * r_v + (1 - shifted_mask) * r_m, x)
    )
    actual = multichannel_wiener(spectra, mask)
    torch.testing.assert_close(
        actual, expected[..., 0].permute(2, 0, 1).cfloat(), atol=1e-3, rtol=1e-3
    )
    assert (
        compute_power(actual - vocals).sum() < 0.85 * compute_power(spectra * mask - vocals).sum()
    )


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (1, 0), (0, 0)])
def test_multichannel_wiener_equals_masking_for_linearly_dependent_channels(gains):
    vocals, accompaniment, mask = generate_sources(1)
    spectra = (vocals + accompaniment) * torch.tensor(gains)[:, None, None]
    torch.testing.assert_close(
        multichannel_wiener(spectra, mask), spectra * mask, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("batch_shape", [(), (3,)])
def test_closed_form_stereo_wiener_matches_multichannel_wiener(batch_shape):
    vocals, accompaniment, mask = generate_sources(2)
    spectra, mask = (x.expand(*batch_shape, *x.shape) for x in (vocals + accompaniment, mask))
    actual, expected = (
        apply_stereo_wiener(spectra.mT, mask.mT).mT,
        multichannel_wiener(spectra, mask),
    )
    assert (actual - expected).norm() < 1e-4 * expected.norm()
