"""The identity of a run, and running on the stems of a past run."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import write_wav

from sepmelody import Audio, Karaoke, Melody, SourceFilter, separate
from sepmelody.dsp.resample import resample
from sepmelody.io.decode import open_audio
from sepmelody.io.stream import AudioStream
from sepmelody.metrics.separation import compute_sdr
from sepmelody.models import KLGLOTT88, Sparsity
from sepmelody.outputs.manifest import Provenance, StoredStems
from sepmelody.pipeline import Pipeline
from sepmelody.pipeline.accumulators import SeparationAccumulator
from sepmelody.prior.weights import SHIPPED, Weights


def apply_gain(mixture, gain=1.0):
    return gain * mixture.samples


def run_pipeline(pipeline, mixture):
    stream = AudioStream.from_audio(mixture)
    accumulator = SeparationAccumulator(stream)
    for chunk in pipeline.pieces(stream):
        accumulator.add_chunk(chunk)
    return accumulator.build_separation()


def write_stems(directory, signals, sample_rate, provenance):
    names = ("vocals.wav", "accompaniment.wav")
    pairs = zip(names, signals, strict=True)
    return StoredStems(*(write_wav(directory / n, x, sample_rate) for n, x in pairs), provenance)


def test_provenance_distinguishes_everything_that_changes_the_stems(tmp_path):
    replace(Weights.read(), record={}).save(tmp_path / "other.safetensors")
    models = [
        *("source_filter", "wiener", "classic", "repet_sim", "karaoke", tmp_path, apply_gain),
        Karaoke(high_hz=4000),
        SourceFilter(rank=20),
        SourceFilter(glottal_source=KLGLOTT88(0.7)),
        SourceFilter(penalties=[Sparsity("activations", 0.1)]),
        partial(apply_gain, gain=0.5),
    ]
    options = [
        {"quality": "fast"},
        {"weights": tmp_path / "other.safetensors"},
        {"segments": [(0, 1)]},
        {"segments": []},
        {"pitch": Melody.from_f0([0, 1], [220, 220])},
    ]
    pipelines = [*map(Pipeline.of, models), *(Pipeline.of("source_filter", **o) for o in options)]
    provenances = [pipeline.provenance for pipeline in pipelines]
    assert len(set(provenances)) == len(provenances)
    assert "0x" not in str(provenances)
    assert [p.separator for p in provenances[:5]] == models[:5]


def test_provenance_ignores_callbacks_and_weights_location(tmp_path):
    shutil.copy(SHIPPED, tmp_path)
    other = Pipeline.of(SourceFilter(rank=24), "cpu", callback=print, weights=tmp_path)
    assert other.provenance == Pipeline.of("source_filter").provenance
    assert other.provenance.inputs_hash


def test_external_code_and_precomputed_stems_are_never_up_to_date(tmp_path):
    for model in (apply_gain, tmp_path, SourceFilter(glottal_source=lambda h, f0_hz: 1 / h)):
        assert not Pipeline.of(model).provenance.inputs_hash


@pytest.mark.parametrize("name", ["source_filter", "karaoke"])
def test_reusing_current_stems_matches_a_fresh_run(song, tmp_path, name):
    mixture = resample(Audio(song.mixture.samples[:, 40_000:80_000], 16_000), 22_050)
    expected = separate(mixture, model=name, device="cpu")
    signals = (expected.vocals.numpy(), expected.accompaniment.numpy())
    stems = write_stems(tmp_path, signals, 22_050, expected.provenance)
    pipeline = Pipeline.of(name, "cpu").reuse_stems(stems)
    actual = run_pipeline(pipeline, mixture)
    assert torch.equal(actual.vocals.samples, expected.vocals.samples)
    np.testing.assert_array_equal(actual.melody.signed_f0_hz, expected.melody.signed_f0_hz)
    assert pipeline.provenance == expected.provenance


def test_stems_of_another_separator_are_converted_to_the_mixture(song, tmp_path):
    mixture = Audio(song.mixture.samples.repeat(1, 2), 16_000)  # longer than one chunk
    references = [stem.samples.repeat(1, 2) for stem in (song.vocals, song.accompaniment)]
    signals = [0.5 * resample(Audio(x, 16_000), 44_100).numpy() for x in references]
    stems = write_stems(tmp_path, signals, 44_100, Provenance("other"))
    pipeline = Pipeline.of("source_filter", "cpu").reuse_stems(stems)
    result = run_pipeline(pipeline, mixture)
    assert compute_sdr(references[0].numpy(), result.vocals.numpy()) > 25
    assert result.melody.voiced.mean() > 0.3 and not result.fits
    assert pipeline.get_input_paths(AudioStream.from_audio(mixture)) == list(stems[:2])


def test_input_paths_include_precomputed_vocals(tmp_path):
    vocals_path = write_wav(tmp_path / "stems" / "a" / "vocals.wav", np.zeros((1, 100)))
    with open_audio(write_wav(tmp_path / "a.wav", np.zeros((1, 100)))) as stream:
        assert Pipeline.of(tmp_path / "stems").get_input_paths(stream) == [vocals_path]
        assert Pipeline.of("karaoke").get_input_paths(stream) == []


def test_save_keeps_the_stems_of_another_separator(song, tmp_path):
    mixture = Audio(song.mixture.samples[:, :8000], 16_000)
    for name in ("karaoke", "mixture", "mixture"):
        separate(mixture, model=name).save(tmp_path)
    assert len(list((tmp_path / "kept").rglob("vocals*.wav"))) == 1
