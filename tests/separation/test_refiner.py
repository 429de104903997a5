from dataclasses import replace

import pytest
import torch

from sepmelody import SourceFilter, separate
from sepmelody.dsp.clips import Clips
from sepmelody.dsp.stft import istft, stft
from sepmelody.metrics.separation import compute_sdr
from sepmelody.prior.features import HOP, WINDOW
from sepmelody.prior.learned import LearnedRefiner
from sepmelody.prior.refiner import REFINER_BIN_COUNT, PhaseRefiner


@pytest.fixture
def refiner():
    torch.manual_seed(0)
    network = PhaseRefiner()
    torch.nn.init.normal_(network.write.weight)
    return network


@pytest.fixture
def spectra(refiner):
    return torch.randn(2, 1, 2, 30, REFINER_BIN_COUNT, dtype=torch.cfloat)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x * 1e-4,
        lambda x: x * 1j,
        lambda x: x.flip(1),
        lambda x: x * torch.tensor([1, -1])[:, None, None],
        lambda x: x.repeat(1, 2, 1, 1),
    ],
    ids=["quieter", "rotated", "swapped", "antiphase", "twice the channels"],
)
def test_correction_is_equivariant_to_gain_phase_and_channels(refiner, spectra, transform):
    expected = transform(refiner(*spectra))
    error = refiner(*map(transform, spectra)) - expected
    assert error.norm() < 1e-4 * expected.norm()


def test_bin_with_single_source_is_unchanged(refiner, spectra):
    mixture, vocals = spectra
    vocals[..., :10], vocals[..., 10:20], mixture[..., :5] = 0, mixture[..., 10:20], 0
    correction = refiner(mixture, vocals)
    assert not correction[..., :20].any() and correction[..., 20:].all()
    assert not refiner(0 * mixture, 0 * vocals).any()


def test_refiner_exceeds_optimal_real_mask(song):
    """No real mask can reach this SDR, so the improvement comes from the phase."""
    clips, reference = (
        Clips.of(song.mixture.samples[None], SourceFilter()),
        song.vocals.samples[None],
    )
    mixture, vocals = (stft(x, WINDOW, HOP) for x in (song.mixture.samples[None], reference))
    optimal_mask = (vocals / mixture).real.nan_to_num().clamp(0, 1)
    masked = istft(optimal_mask * mixture, HOP, reference.shape[-1])
    before, after = (
        compute_sdr(reference[0].numpy(), x[0].numpy())
        for x in (masked, LearnedRefiner()(clips, masked))
    )
    assert after > before + 0.2


@pytest.mark.parametrize(
    "overrides", [{}, {"hop": 256}, {"sample_rate": 12_000, "window": 768, "hop": 240}], ids=str
)
def test_refiner_improves_sdr_on_any_grid(song, overrides):
    model = SourceFilter(**overrides)
    unrefined, refined = (
        compute_sdr(song.vocals.numpy(), separate(song.mixture, model=variant).vocals.numpy())
        for variant in (replace(model, refine=False), model)
    )
    assert refined > unrefined + 0.2


@pytest.mark.parametrize("preset", ["network", "wiener", "pitch_prior", "classic"])
def test_presets_without_fusion_have_no_refiner(song, preset):
    model = SourceFilter.preset(preset)
    assert model.analyse(Clips.of(song.mixture.samples[None, :, :8000], model)).refine is None


def test_abrupt_edges_in_digital_silence_get_no_click(song):
    mixture, reference = (
        torch.nn.functional.pad(audio.samples[:, 50_000:80_000], (700, 700))
        for audio in (song.mixture, song.vocals)
    )
    unrefined, refined = (
        separate(mixture, 16_000, model=SourceFilter(refine=refine)).vocals.samples - reference
        for refine in (False, True)
    )
    for edge in (slice(1500), slice(-1500, None)):
        assert refined[:, edge].norm() < 1.2 * unrefined[:, edge].norm()


def test_correction_is_bounded_for_large_weights(refiner, spectra):
    for weight in refiner.parameters():
        torch.nn.init.normal_(weight, std=3)
    mixture, vocals = spectra
    assert (refiner(mixture, vocals).abs() <= 3 * (vocals.abs() + (mixture - vocals).abs())).all()
