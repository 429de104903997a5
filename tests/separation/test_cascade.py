"""Inference with the refiner cascade. Its weights are random, so these test invariants only."""

from dataclasses import replace

import pytest
import torch

from sepmelody import SourceFilter, separate
from sepmelody.dsp.clips import Clips
from sepmelody.dsp.resample import resample
from sepmelody.prior.cascade import RefinerCascade
from sepmelody.prior.learned import LearnedPrior, LearnedRefiner
from sepmelody.prior.refiner import MAX_GAIN
from sepmelody.prior.weights import Weights

CPU = torch.device("cpu")


def create_cascade(output_std):
    torch.manual_seed(0)
    cascade = RefinerCascade()
    for stage in (*cascade.low_band, cascade.high_band):
        torch.nn.init.normal_(stage.output.weight, std=output_std)
    return cascade


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The shipped prior with no cascade, with a zero-initialized one, and with a random one."""
    directory, shipped = tmp_path_factory.mktemp("weights"), Weights.read()
    cascades = {"none": None, "zero": create_cascade(0), "random": create_cascade(0.1)}
    for name, cascade in cascades.items():
        replace(shipped, cascade=cascade).save(directory / name)
    priors = {name: LearnedPrior(str(directory / name), bfloat16=False) for name in cascades}
    return {name: SourceFilter(pitch_prior=prior) for name, prior in priors.items()}


@pytest.fixture
def refiner(models):
    return LearnedRefiner.from_prior(models["random"].pitch_prior)


def crop_excerpt(audio, sample_rate=16_000, duration_s=1.5):
    samples = resample(audio, sample_rate).samples[:, 3 * sample_rate :]
    return samples[:, : round(duration_s * sample_rate)]


def test_zero_initialized_cascade_and_fast_quality_change_nothing(song, models):
    variants = [models["none"], models["zero"], replace(models["random"], quality="fast")]
    expected, zero, fast = (
        separate(crop_excerpt(song.mixture, 44_100), 44_100, model=model).vocals.samples
        for model in variants
    )
    assert torch.equal(zero, expected) and torch.equal(fast, expected)


@pytest.mark.parametrize(
    ("sample_rate", "channel_count"), [(4000, 1), (8000, 2), (22_050, 1), (48_000, 6)]
)
@pytest.mark.parametrize("bfloat16", [False, True])
def test_cascade_supports_any_format(song, models, sample_rate, channel_count, bfloat16):
    mixture = crop_excerpt(song.mixture, sample_rate, 0.7).repeat(3, 1)[:channel_count]
    refiner = replace(LearnedRefiner.from_prior(models["random"].pitch_prior), bfloat16=bfloat16)
    unrefined, refined = (
        separate(mixture, sample_rate, model=model, segments=[(0, 1)]).vocals.samples
        for model in (models["none"], replace(models["none"], refiner=refiner))
    )
    assert refined.shape == mixture.shape
    assert 0.01 < (refined - unrefined).norm() / unrefined.norm() < 1


@pytest.mark.parametrize("sample_count", [1, 5, 300])
def test_cascade_supports_input_shorter_than_a_window(song, models, sample_count):
    mixture = crop_excerpt(song.mixture, 44_100)[:, :sample_count]
    result = separate(mixture, 44_100, model=models["random"], segments=[(0, 1)])
    torch.testing.assert_close(result.vocals.samples + result.accompaniment.samples, mixture)


@pytest.mark.parametrize("gain", [1e-3, 32768])
def test_cascade_is_gain_equivariant(song, refiner, gain):
    def refine_vocals(mixture, vocals):
        vocals = refiner(Clips.of(mixture[None], SourceFilter()), vocals[None])[0]
        return refiner.refine_high_band(mixture, vocals, 16_000, CPU)

    mixture, vocals = crop_excerpt(song.mixture), crop_excerpt(song.vocals)
    expected = refine_vocals(mixture, vocals)
    error = refine_vocals(gain * mixture, gain * vocals) / gain - expected
    assert error.norm() < 1e-3 * expected.norm()


def test_high_band_refiner_changes_only_the_high_band(refiner):
    mixture, vocals = torch.randn(2, 2, 44_100, generator=torch.Generator().manual_seed(0))
    correction = refiner.refine_high_band(mixture, vocals, 44_100, CPU) - vocals
    power = torch.fft.rfft(correction * torch.hann_window(44_100)).abs().square()
    assert power[:, :3000].sum() < 1e-4 * power[:, 3000:].sum()


def test_correction_is_bounded_for_large_weights():
    cascade = create_cascade(1e3)
    mixture, vocals = torch.randn(2, 1, 2, 8000)
    # Each source has at most four complex gains, with parts bounded by MAX_GAIN.
    bound = 4 * 2**0.5 * MAX_GAIN * (vocals.norm() + (mixture - vocals).norm())
    outputs = [stage(mixture, vocals) for stage in cascade.low_band]
    for refined in (*outputs, cascade.high_band(mixture, vocals, 32_000)):
        assert 0 < (refined - vocals).norm() < bound


@pytest.mark.parametrize("overrides", [{}, {"hop": 256}], ids=str)
def test_batch_matches_single_clips(song, refiner, overrides):
    grid, lengths = SourceFilter(**overrides), torch.tensor([24_000, 11_234])
    mixture, vocals = (crop_excerpt(x).expand(2, -1, -1) for x in (song.mixture, song.vocals))
    vocals = vocals * (torch.arange(24_000) < lengths[:, None, None])
    batched = refiner(Clips.of(mixture, grid, lengths), vocals)
    for row, length in enumerate(lengths):
        index = (slice(row, row + 1), ..., slice(length))
        expected = refiner(Clips.of(mixture[index], grid), vocals[index])
        torch.testing.assert_close(batched[index], expected, atol=2e-4, rtol=0)
        assert not batched[row, :, length:].any()


def test_samples_outside_vocal_segments_stay_silent(song, models):
    mixture = resample(song.mixture, 32_000)
    unrefined, refined = (
        separate(mixture, model=models[name], segments=[(2, 3), (3.8, 4.5)]).vocals.samples
        for name in ("none", "random")
    )
    for start_s, end_s in ((0, 1.8), (3.2, 3.6), (4.7, 8)):
        interval = slice(round(start_s * 32_000), round(end_s * 32_000))
        assert refined[:, interval].abs().max() < 1e-5
    assert (refined - unrefined).norm() > 0.01 * unrefined.norm()


def test_stage_runs_in_equal_blocks_on_active_spans_only(refiner):
    lengths = []

    def add_mixture(mixture, vocals):
        lengths.append(vocals.shape[-1])
        return vocals + mixture

    mixture, vocals = torch.rand(1, 50_000), torch.zeros(1, 50_000)
    vocals[:, :2000] = vocals[:, 10_000:20_000] = vocals[:, 21_000:40_000] = 1
    refined = refiner._refine_active_spans(add_mixture, mixture, vocals, 1000)
    assert lengths == [2000 + 640] + [10_000 + 2 * 640] * 3
    assert not refined[vocals == 0].any()
    for interval in (slice(1990), slice(10_010, 19_990), slice(21_010, 39_990)):
        torch.testing.assert_close(refined[:, interval], 1 + mixture[:, interval])
