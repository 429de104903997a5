"""Chunking, crossfading, and the time base of annotations."""

import inspect
import traceback
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import sepmelody
from sepmelody import Audio, Estimate, Melody, Needs, SourceFilter
from sepmelody.dsp.resample import resample
from sepmelody.errors import AnnotationError
from sepmelody.io.stream import AudioStream
from sepmelody.metrics.melody import score_melody
from sepmelody.pipeline import Pipeline
from sepmelody.pipeline.accumulators import SeparationAccumulator
from sepmelody.prior.network import PriorNetwork
from sepmelody.types import Note


def create_pipeline(function, **needs):
    function.needs = Needs(**needs)
    return Pipeline.of(function, "cpu")


@pytest.mark.parametrize("seed", range(25))
def test_chunks_partition_song_and_include_context(seed):
    rng = np.random.default_rng(seed)
    sample_rate, duration_s = (
        int(rng.choice([1000, 1003, 11_025])),
        rng.choice([0.002, 3, 47]) * rng.uniform(1, 2),
    )
    piece_s, context_s = rng.uniform(0.5, 25), rng.choice([0, 0.1, 2, 30])
    samples = torch.arange(int(duration_s * sample_rate), dtype=torch.float32)[None]
    input_spans = []

    def halve_samples(mixture, piece):
        assert abs(float(mixture.samples[0, 0]) - piece.start_s * sample_rate) <= 0.501
        input_spans.append((piece.start_s, piece.start_s + mixture.duration))
        return mixture.samples.div_(2)

    frame_s = [None, 0.02, 1 / 86][seed % 3]
    pipeline = create_pipeline(halve_samples, piece_s=piece_s, context_s=context_s, frame_s=frame_s)
    chunks = []
    for chunk in pipeline.pieces(AudioStream.from_audio(Audio(samples, sample_rate)), melody=False):
        chunks.append(chunk)
        assert input_spans[-1][0] <= max(chunk.start_s - context_s, 0) + 1e-3
        assert (
            input_spans[-1][1]
            >= min(chunk.end_s + context_s, samples.shape[1] / sample_rate) - 1e-3
        )
    assert max(end - start for start, end in input_spans) <= 1.5 * piece_s + 2 * context_s + 0.1
    assert all(first.end_s == second.start_s for first, second in pairwise(chunks))
    for stem in ("vocals", "accompaniment"):
        assert torch.equal(torch.cat([getattr(c, stem).samples for c in chunks], -1), samples / 2)


def test_chunk_boundaries_are_crossfaded():
    def return_offset(mixture, piece):
        return torch.tensor(piece.start_s).expand_as(mixture.samples)

    estimate = create_pipeline(return_offset, piece_s=4, context_s=1).compute_estimate(
        Audio(torch.zeros(1, 12_000), 1000)
    )
    assert estimate.vocals.samples.max() > 6 and estimate.vocals.samples.diff().abs().max() < 0.01


def test_annotations_are_shifted_to_song_time():
    def annotate_times(mixture, piece):
        times = np.arange(round(mixture.duration * 10)) / 10
        melody = Melody.from_f0(times, 100 + piece.start_s + times)
        notes = [Note(on - piece.start_s, on + 1 - piece.start_s, 60) for on in range(30)]
        return Estimate(melody=melody, segments=piece.segments, notes=notes)

    pipeline = replace(
        create_pipeline(annotate_times, piece_s=7, frame_s=0.1), segments=[(1, 2), (5, 26)]
    )
    estimate = pipeline.compute_estimate(Audio(torch.zeros(1, 30_000), 1000))
    np.testing.assert_allclose(estimate.melody.times, np.arange(300) / 10)
    np.testing.assert_allclose(estimate.melody.f0_hz, 100 + estimate.melody.times)
    np.testing.assert_allclose([note.onset_s for note in estimate.notes], range(30), atol=1e-9)
    assert estimate.segments == [(1, 2), (5, 26)] and estimate.vocals is None


def test_fallback_melody_is_independent_of_chunking():
    song = sepmelody.example(20, seed=2)
    vocals = resample(song.vocals, 11_025)  # where a frame is not a whole number of samples
    pipeline = create_pipeline(lambda mixture: mixture, piece_s=4.3)
    results = []
    for extractor in (pipeline.fallback_extractor, replace(pipeline.fallback_extractor, piece_s=6)):
        stream = AudioStream.from_audio(vocals)
        accumulator = SeparationAccumulator(stream)
        for chunk in replace(pipeline, fallback_extractor=extractor).pieces(stream):
            accumulator.add_chunk(chunk)
        results.append(accumulator.build_separation())
    whole, chunked = results
    assert torch.equal(chunked.vocals.samples, vocals.samples)
    np.testing.assert_array_equal(chunked.melody.times, whole.melody.times)
    assert score_melody(whole.melody, chunked.melody)["overall_accuracy"] > 0.98


def test_melody_extraction_receives_input_sample_rate():
    rates = []

    class SampleRateRecorder(SourceFilter):
        def prepare(self, chunk):
            rates.append(chunk.mixture.sample_rate)
            return super().prepare(chunk)

    sepmelody.extract_melody(np.zeros(4000), 48_000, model=SampleRateRecorder())
    assert rates == [48_000]


def test_stream_is_read_lazily_and_reports_progress():
    read_blocks, progress_s = [], []
    blocks = (read_blocks.append(second) or torch.zeros(1, 1000) for second in range(10_000))
    pipeline = replace(
        create_pipeline(lambda mixture: mixture, piece_s=10), progress=progress_s.append
    )
    for chunk in pipeline.pieces(AudioStream("a", 1000, 1, blocks), melody=False):
        if chunk.end_s > 25:
            break
    assert len(read_blocks) < 40 and progress_s == pytest.approx([10, 20], abs=0.01)


@pytest.mark.parametrize("function", [sepmelody.separate, sepmelody.extract_melody])
def test_segments_outside_song_are_rejected(function):
    with pytest.raises(AnnotationError, match="lasts"):
        function(np.zeros(4000), 8000, segments=[(500, 2000)])


def test_custom_melody_extractor_needs_no_fallback(song):
    model = SourceFilter.preset("classic")

    class DelegatingExtractor:
        __call__, prepare, separate_batch, finish = (
            getattr(model, name) for name in ("__call__", "prepare", "separate_batch", "finish")
        )
        needs, weights_paths = model.needs, ()
        with_weights = optimize_for_melody = check_annotations = lambda self, *_: self

    pipeline = replace(Pipeline.of(DelegatingExtractor(), "cpu"), fallback_extractor=None)
    melody = pipeline.optimize_for_melody().extract_melody(AudioStream.from_audio(song.mixture))
    np.testing.assert_array_equal(melody.f0_hz, model(song.mixture).melody.f0_hz)


def test_separate_reaches_network_through_at_most_six_files(song, monkeypatch):
    filenames, forward = set(), PriorNetwork.forward

    def record_stack(*arguments, **options):
        filenames.update(frame.filename for frame in traceback.extract_stack())
        return forward(*arguments, **options)

    monkeypatch.setattr(PriorNetwork, "forward", record_stack)
    sepmelody.separate(song.mixture.samples[:, :8000], 16_000, device="cpu")
    filenames.add(inspect.getfile(PriorNetwork))
    package = Path(sepmelody.__file__).parent
    assert 1 < sum(Path(name).is_relative_to(package) for name in filenames) <= 6
