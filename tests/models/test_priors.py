"""The accepted outputs of a pitch prior, and the harmonic-summation prior."""

import numpy as np
import pytest
import torch

from sepmelody import SourceFilter, extract_melody, separate
from sepmelody.dsp.clips import Clips
from sepmelody.errors import SettingsError
from sepmelody.metrics.melody import score_melody
from sepmelody.metrics.separation import compute_sdr
from sepmelody.models import KLGLOTT88, HannBumps, Leaps, Rosenberg
from sepmelody.prior.harmonic import HarmonicPrior
from sepmelody.prior.interface import Guess
from sepmelody.prior.learned import LearnedPrior


@pytest.mark.parametrize(
    "wrap",
    [lambda prior_output: prior_output, lambda prior_output: Guess(*prior_output[:3])],
    ids=["unchanged", "reconstructed"],
)
def test_wrapped_prior_still_uses_mask_fusion(song, result, wrap):
    model = SourceFilter(pitch_prior=lambda clips: wrap(LearnedPrior()(clips)))
    separation = separate(song.mixture, model=model, device="cpu")
    torch.testing.assert_close(separation.vocals.samples, result.vocals.samples)


def test_prior_may_return_only_a_mask(song):
    model = SourceFilter(pitch_prior=lambda clips: Guess(mask=LearnedPrior()(clips).mask))
    separation = separate(song.mixture, model=model)
    assert compute_sdr(song.vocals.numpy(), separation.vocals.numpy()) > 9
    assert score_melody(song.melody, separation.melody)["overall_accuracy"] > 0.8


def test_near_zero_mask_yields_no_voiced_frames(song):
    model = SourceFilter(pitch_prior=lambda clips: Guess(mask=0 * clips.power + 0.005))
    assert not extract_melody(song.accompaniment, model=model).voiced.any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pitch_prior": LearnedPrior(mask=False), "mask_from": "prior"}, "returned no mask"),
        ({"pitch_prior": lambda clips: Guess()}, "a pitch, a mask or both"),
        ({"pitch_prior": lambda clips: Guess(mask=clips.power.mT)}, "mask is a tensor of shape"),
        ({"pitch_prior": lambda clips: Guess(clips.power)}, "pitch is a tensor of shape"),
    ],
)
def test_invalid_prior_output_is_rejected(song, overrides, message):
    with pytest.raises(SettingsError, match=message):
        separate(song.mixture.samples[:, :8000], 16_000, model=SourceFilter(**overrides))


@pytest.mark.parametrize(
    ("component_type", "name", "value"),
    [
        (HannBumps, "count", 0),
        (HannBumps, "count", 2.5),
        (HannBumps, "warp", 0),
        (KLGLOTT88, "open_quotient", 0),
        (KLGLOTT88, "open_quotient", None),
        (Rosenberg, "opening", -1),
        (Rosenberg, "closing", "x"),
        (HarmonicPrior, "steady_s", 0),
        (Leaps, "semitone_cost", float("nan")),
    ],
)
def test_invalid_component_setting_is_named_in_the_error(component_type, name, value):
    with pytest.raises(SettingsError, match=name):
        component_type(**{name: value})


def test_harmonic_prior_is_independent_of_batching(song):
    model, lengths = SourceFilter(), [50_000, 31_234, 700]
    audio = torch.stack([song.mixture.samples[:, s : s + 50_000] for s in (20_000, 40_000, 58_000)])
    batched = HarmonicPrior()(Clips.of(audio, model, torch.tensor(lengths))).pitch
    for index, length in enumerate(lengths):
        expected = HarmonicPrior()(Clips.of(audio[index : index + 1, :, :length], model)).pitch[0]
        torch.testing.assert_close(
            batched[index, :, : expected.shape[-1]], expected, atol=2e-3, rtol=0
        )


def test_classic_preset_loads_no_weights(song, monkeypatch):
    monkeypatch.setattr("sepmelody.prior.learned.load_weights", None)
    separation = separate(song.mixture, model="classic")
    assert compute_sdr(song.vocals.numpy(), separation.vocals.numpy()) > 6
    assert score_melody(song.melody, separation.melody)["raw_pitch_accuracy"] > 0.85
    melody = extract_melody(song.mixture, model="classic")
    np.testing.assert_allclose(melody.f0_hz, separation.melody.f0_hz, rtol=1e-4)


def test_guide_keeps_a_long_fit_near_the_prior_mask(song):
    clips = Clips.of(song.mixture.samples[None, :, 32_000:80_000], SourceFilter())
    prior_output = LearnedPrior()(clips)

    def compute_distance(**overrides):
        model = SourceFilter.preset("wiener", pitch_prior=lambda _: prior_output, **overrides)
        return ((model.analyse(clips).mask - prior_output.mask).square() * clips.power).sum()

    guided_distance = compute_distance(iterations=30)
    assert guided_distance < 1.2 * compute_distance()
    assert guided_distance < 0.5 * compute_distance(iterations=30, guide_weight=0)
