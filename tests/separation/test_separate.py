import numpy as np
import pytest
import torch
from helpers import write_wav

import sepmelody
from sepmelody import Audio, Melody, SourceFilter, extract_melody, separate
from sepmelody.dsp.clips import Clips, pitch_axis
from sepmelody.dsp.high_band import get_high_band_hop
from sepmelody.dsp.resample import resample
from sepmelody.errors import AudioError, SettingsError
from sepmelody.metrics.melody import score_melody
from sepmelody.metrics.separation import compute_sdr
from sepmelody.models import Rosenberg
from sepmelody.prior.interface import Guess, encode_pitch
from sepmelody.prior.learned import LearnedPrior
from sepmelody.synth.singer import synthesize_singing
from sepmelody.types import Note


def score_vocals(song, estimate):
    return compute_sdr(song.vocals.numpy(), estimate.vocals.numpy())


def compute_agreement(first, second):
    return score_melody(first, second)["overall_accuracy"]


def test_separate_returns_stems_melody_and_segments(song, result):
    assert score_vocals(song, result) > 9
    assert score_melody(song.melody, result.melody)["raw_pitch_accuracy"] > 0.93
    assert result.posterior.shape == (len(result.pitches_hz), len(result.melody.times))
    assert result.posterior.sum(0).max() <= 1 + 1e-5
    assert result.log_likelihood[-1] > result.log_likelihood[0]
    assert result.parameters.filters.shape == (1, 513, SourceFilter().filters)
    assert result.segments[0].start_s > 1  # after the introduction
    assert result.segments[-1].end_s == 8


def test_pitch_resolution_exceeds_grid(song, result):
    reference_hz = song.melody.at(result.melody.times)
    voiced = (reference_hz > 0) & result.melody.voiced
    assert np.median(np.abs(1200 * np.log2(result.melody.f0_hz[voiced] / reference_hz[voiced]))) < 7


def test_extract_melody_matches_separate(song, result):
    melody = extract_melody(song.mixture, device="cpu")
    np.testing.assert_allclose(melody.signed_f0_hz, result.melody.signed_f0_hz, rtol=1e-4)


@pytest.mark.parametrize("midi", [36, 48, 72, 84.9, 90, 96])
def test_pitch_range_covers_65_to_2100_hz(midi):
    notes = [Note(0.5 * i, 0.5 * i + 0.45, midi) for i in range(6)]
    vocals, f0 = synthesize_singing(notes, 300, np.random.default_rng(0), vibrato_depth=0.5)
    reference = Melody.from_f0(np.arange(300) / 100, f0)
    assert score_melody(reference, extract_melody(vocals, 16_000))["raw_pitch_accuracy"] > 0.8


def test_separation_is_deterministic_and_preserves_global_rng(song, result):
    state = torch.get_rng_state()
    repeated = separate(song.mixture, device="cpu")
    assert torch.equal(repeated.vocals.samples, result.vocals.samples)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("sample_rate", "channels"), [(8000, 1), (11_025, 2), (44_100, 2), (48_000, 6), (192_000, 1)]
)
def test_stems_preserve_shape_and_sum_to_input(song, sample_rate, channels):
    excerpt = slice(2 * sample_rate, 5 * sample_rate + 1)
    mixture, reference = (
        resample(audio, sample_rate).samples.repeat(3, 1)[:channels, excerpt]
        for audio in (song.mixture, song.vocals)
    )
    estimate = separate(mixture, sample_rate)
    assert estimate.vocals.sample_rate == sample_rate
    torch.testing.assert_close(estimate.vocals.samples + estimate.accompaniment.samples, mixture)
    assert compute_sdr(reference.numpy(), estimate.vocals.numpy()) > 7


def test_high_band_mask_follows_vocal_activity():
    vocals, _ = synthesize_singing(
        [Note(1 + i / 2, 1.5 + i / 2, 60 + i) for i in range(4)], 400, np.random.default_rng(0)
    )
    upsampled = resample(Audio(torch.tensor(vocals[None]).float(), 16_000), 48_000).samples
    high_tone = (
        1e-2 * upsampled.std() * torch.sin(2 * torch.pi * torch.arange(upsampled.shape[1]) / 4)
    )
    estimate = separate(upsampled + high_tone, 48_000).vocals.samples[0]
    gain = (estimate * high_tone).view(8, -1).sum(1) / high_tone.square().view(8, -1).sum(1)
    assert gain[0].abs() < 0.05 and gain[2:6].mean() > 0.4


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x * 10 ** (-50 / 20),
        lambda x: x * 32768,
        lambda x: x * 0.01 + 0.3,
        lambda x: torch.cat([x, 0 * x]),
        lambda x: torch.cat([x, -x]),
    ],
    ids=["quiet", "loud", "offset", "silent channel", "antiphase"],
)
def test_melody_is_invariant_to_gain_offset_and_channels(song, transform):
    mono = resample(song.mixture, 22_050).samples[:1, : 5 * 22_050]
    assert compute_agreement(*(separate(x, 22_050).melody for x in (mono, transform(mono)))) > 0.97
    # bfloat16 rounding flips near ties, so exact agreement requires float32.
    model = SourceFilter(pitch_prior=LearnedPrior(bfloat16=False))
    expected, estimate = (separate(x, 22_050, model=model).melody for x in (mono, transform(mono)))
    assert (estimate.voiced == expected.voiced).all()
    np.testing.assert_allclose(
        estimate.f0_hz[estimate.voiced], expected.f0_hz[estimate.voiced], rtol=2e-3
    )


@pytest.mark.parametrize("sample_count", [1, 2, 300, 1500, 60_000])
@pytest.mark.parametrize("level", [0.0, 0.5])
def test_silent_and_short_input_gives_valid_output(sample_count, level):
    mixture = torch.full((2, sample_count), level)
    estimate = separate(mixture, 44_100)
    assert torch.equal(estimate.accompaniment.samples, mixture)
    assert not estimate.vocals.samples.any()
    assert not estimate.melody.voiced.any() and not estimate.segments
    assert estimate.log_likelihood.isfinite().all()


@pytest.mark.parametrize("sample_count", [5, 300, 1500])
def test_clips_shorter_than_window_sum_to_input(song, sample_count):
    mixture = song.mixture.samples[:, 50_000 : 50_000 + sample_count]
    estimate = separate(mixture, 16_000)
    torch.testing.assert_close(estimate.vocals.samples + estimate.accompaniment.samples, mixture)


def test_instrumental_and_fully_vocal_songs(song):
    assert separate(song.accompaniment).melody.voiced.mean() < 0.05
    instrumentals = [separate(sepmelody.example(6, seed=seed).accompaniment) for seed in range(8)]
    assert np.mean([output.melody.voiced.mean() for output in instrumentals]) < 0.1
    is_silent = [not (output.segments or output.vocals.samples.any()) for output in instrumentals]
    assert sum(is_silent) >= 7
    assert score_vocals(song, separate(song.mixture, segments=[(0, 8)])) > 9


@pytest.mark.parametrize("overrides", [{}, {"hop": 256, "steps_per_semitone": 2}], ids=str)
def test_batch_matches_single_clips(song, overrides):
    model = SourceFilter(pitch_prior=LearnedPrior(bfloat16=False), **overrides)
    lengths = [70_000, 41_234, 700]
    audio = torch.stack([song.mixture.samples[:, s : s + 70_000] for s in (20_000, 40_000, 58_000)])
    batch = Clips.of(audio, model, torch.tensor(lengths))
    batched = model.analyse(batch)
    batch_vocals = batched.refine(batch, model.voice(batch, batched.mask))
    for index, length in enumerate(lengths):
        clips = Clips.of(audio[index : index + 1, :, :length], model)
        single = model.analyse(clips)
        posterior = batched.posterior[index, :, : clips.frames]
        torch.testing.assert_close(posterior, single.posterior[0], atol=2e-3, rtol=0)
        (vocals,) = single.refine(clips, model.voice(clips, single.mask))
        torch.testing.assert_close(batch_vocals[index, :, :length], vocals, atol=2e-4, rtol=0)
        torch.testing.assert_close(
            batched.fit.log_likelihood[index], single.fit.log_likelihood[0], rtol=1e-3, atol=0.01
        )


def test_short_chunks_add_little_error_with_em():
    song = sepmelody.example(26, seed=2)
    mixture, reference = resample(song.mixture, 22_050), resample(song.vocals, 22_050).numpy()
    whole, chunked = separate(mixture), separate(mixture, model=SourceFilter(piece_s=6))
    assert len(chunked.fits) == 4
    np.testing.assert_array_equal(chunked.melody.times, whole.melody.times)
    assert compute_agreement(whole.melody, chunked.melody) > 0.98
    whole_errors, chunked_errors = (
        np.square(x.vocals.numpy() - reference).sum(0)[: 26 * 22_050].reshape(26, -1).sum(1)[3:]
        for x in (whole, chunked)
    )
    assert (chunked_errors < 1.25 * whole_errors).all()  # in each second with vocals
    assert chunked_errors.sum() < 1.05 * whole_errors.sum()


def test_chunking_adds_no_boundary_error_or_drift():
    song = sepmelody.example(26, seed=2)
    mixture = resample(song.mixture, 22_050)
    # This preset fits nothing per chunk, so any difference comes from the chunking.
    whole, chunked = (
        separate(mixture, model=SourceFilter.preset("network", piece_s=s)) for s in (99, 6)
    )
    np.testing.assert_array_equal(chunked.melody.times, whole.melody.times)
    assert compute_agreement(whole.melody, chunked.melody) > 0.99
    for start in range(3 * 22_050, 25 * 22_050, 11_025):
        assert (
            compute_sdr(*(x.vocals.numpy()[:, start : start + 11_025] for x in (whole, chunked)))
            > 25
        )


def test_user_segments_override_segmenter(song, tmp_path):
    (tmp_path / "labels.txt").write_text("3.0\t5.0\tverse\n")
    estimate = separate(song.mixture, segments=tmp_path / "labels.txt")
    np.testing.assert_allclose(estimate.segments, [(3, 5)], atol=0.02)
    assert estimate.vocals.samples[:, 88_000:].abs().max() < 1e-6
    assert estimate.melody.voiced[150:250].mean() > 0.7 and not estimate.melody.voiced[251:].any()


def test_user_pitch_overrides_prior(song):
    detuned = Melody.from_f0(song.melody.times, song.melody.f0_hz * 1.2)
    correct, misled = (separate(song.mixture, pitch=pitch) for pitch in (song.melody, detuned))
    assert compute_agreement(detuned, misled.melody) > 0.97
    assert score_vocals(song, correct) > score_vocals(song, misled) + 1


def test_published_preset_increases_likelihood_and_logs_missing_segments(song, caplog):
    caplog.set_level("INFO")
    estimate = separate(
        song.mixture.samples[:, :64_000],
        16_000,
        model=SourceFilter.preset("published", iterations=3),
    )
    assert (estimate.log_likelihood.diff() > 0).all()
    assert (estimate.parameters.gains == 1).all() and estimate.parameters.gains.shape[2] == len(
        estimate.pitches_hz
    )
    assert "estimates them" in caplog.text


def test_custom_pitch_prior_guides_separation(song):
    def encode_reference_pitch(clips):
        f0_hz = torch.tensor(song.melody.at(np.arange(clips.frames) / clips.frame_rate)).float()
        return Guess(encode_pitch(f0_hz, pitch_axis(clips.grid)).T[None])

    def predict_uniform_pitch(clips):
        return Guess(torch.ones_like(encode_reference_pitch(clips).pitch).softmax(-2))

    informed, uninformed = (
        score_vocals(song, separate(song.mixture, model=SourceFilter(pitch_prior=prior)))
        for prior in (encode_reference_pitch, predict_uniform_pitch)
    )
    assert informed > 11 and -1 < uninformed < 3


@pytest.mark.parametrize(
    "overrides",
    [
        {"glottal_source": Rosenberg()},
        {"glottal_source": lambda harmonics, f0_hz: 1 / harmonics},
        {"filter_basis": lambda hz: torch.ones(len(hz), 1)},
        {"segmenter": lambda clips, guess: torch.arange(clips.frames)[None] > 200},
        {"beta": 0.0},
        {"sample_rate": 22_050, "window": 2048, "hop": 441},
        {"fmin": 100.0, "fmax": 700.0, "steps_per_semitone": 5},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_each_component_is_replaceable(song, result, overrides):
    estimate = separate(song.mixture, model=SourceFilter(**overrides))
    assert (estimate.vocals.samples - result.vocals.samples).abs().max() > 1e-3
    assert score_vocals(song, estimate) > 3


def test_custom_glottal_source_changes_wiener_filter(song):
    default, custom = (
        separate(song.mixture, model=SourceFilter.preset("wiener", **overrides))
        for overrides in ({}, {"glottal_source": lambda harmonics, f0_hz: 1 / harmonics})
    )
    assert (default.vocals.samples - custom.vocals.samples).abs().max() > 1e-3
    assert score_vocals(song, custom) > 3


@pytest.mark.parametrize(
    "overrides", [{"rank": 0}, {"rank": 2.5}, {"fmax": 9000}, {"tau": np.nan}, {"mask_from": "x"}]
)
def test_invalid_setting_is_named_in_error(overrides):
    with pytest.raises(SettingsError, match=next(iter(overrides))):
        SourceFilter(**overrides)


def test_unavailable_device_is_rejected(song):
    with pytest.raises(SettingsError, match="cuda:99"):
        separate(song.mixture, device="cuda:99")


def test_arrays_tensors_and_files_give_same_stems(song, tmp_path):
    pcm = (song.mixture.numpy()[:, 32_000:64_000].T * 32767).astype(np.int16)
    expected = separate(write_wav(tmp_path / "a.wav", pcm.T, subtype="PCM_16")).vocals.samples
    for samples in (pcm, pcm.T / 32768, torch.tensor(pcm.T / 32768).requires_grad_()):
        assert torch.equal(separate(samples, 16_000).vocals.samples, expected)


@pytest.mark.parametrize(
    ("samples", "sample_rate", "cause"),
    [
        (np.zeros(100), None, "sample_rate"),
        (np.zeros(0), 8000, "no samples"),
        (np.array([0, np.nan]), 8000, "NaN"),
        (np.zeros((40, 100)), 8000, "40 channels"),
        (np.zeros((1, 2, 100)), 8000, "shape"),
    ],
)
def test_invalid_arrays_are_rejected(samples, sample_rate, cause):
    with pytest.raises(AudioError, match=cause):
        separate(samples, sample_rate)


def test_result_plots_renders_and_saves(result, tmp_path):
    line = result.plot().lines[0].get_ydata()
    assert (np.isfinite(line) == result.melody.voiced).all()
    page = result._repr_html_()
    assert page.count("<audio") == 2 and "image/png" in page
    result.save(tmp_path)
    assert torch.equal(sepmelody.load(tmp_path / "vocals.wav").samples, result.vocals.samples)


@pytest.mark.parametrize(
    "model", [SourceFilter.preset("network"), "repet_sim"], ids=["network", "repet_sim"]
)
@pytest.mark.parametrize("shortfall", [0, 1, 2, 10, 100, 500])
def test_vocals_do_not_end_in_a_click(song, model, shortfall):
    """A length just below a multiple of the hop puts the last samples under a window near 0."""
    hop = 1412 if model == "repet_sim" else get_high_band_hop(44_100)
    mixture = resample(song.mixture, 44_100).samples[:, 3 * 44_100 :][:, : 40 * hop - shortfall]
    mixture = mixture + 0.02 * torch.randn(
        mixture.shape, generator=torch.Generator().manual_seed(0)
    )
    vocals = separate(mixture, 44_100, model=model, segments=[(0, 2)]).vocals.samples
    assert vocals[:, -hop:].abs().max() < mixture.abs().max()


def test_fusion_and_refiner_are_replaceable(song):
    def select_prior_mask(clips, prior_mask, wiener_mask, accompaniment_variance):
        return prior_mask

    custom = SourceFilter(fusion=select_prior_mask, refiner=lambda clips, vocals: vocals / 2)
    mixture = song.mixture.samples[:, 40_000:70_000]
    actual, unrefined = (
        separate(mixture, 16_000, model=model).vocals.samples
        for model in (custom, SourceFilter(mask_from="prior"))
    )
    assert actual.any()
    torch.testing.assert_close(actual, unrefined / 2)
