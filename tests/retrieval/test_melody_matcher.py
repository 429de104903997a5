import numpy as np
import pytest
import torch

from sepmelody import example
from sepmelody.datasets.search import perturb_notes, synthesize_hum
from sepmelody.errors import UnusableQueryError
from sepmelody.io.midi import MidiMelody
from sepmelody.io.stream import AudioStream, to_audio
from sepmelody.metrics.search import score_ranking
from sepmelody.retrieval import kernels
from sepmelody.retrieval.contour import CONTOUR_RATE
from sepmelody.retrieval.melody_matcher import MelodyMatcher
from sepmelody.synth.notes import generate_melody
from sepmelody.types import Note

MATCHER, CPU = MelodyMatcher(), torch.device("cpu")
MELODIES = [generate_melody(90, 60, 0.4, np.random.default_rng(seed)) for seed in range(101)]


def build_library(melodies):
    return MATCHER.library([MATCHER.describe(MidiMelody([notes]), CPU) for notes in melodies])


def extract_phrase(melody, start_s, stretch=1.0, shift=0):
    """Return the notes of 8 s from `start_s`, time-stretched and transposed."""
    return [
        Note((onset_s - start_s) * stretch, (offset_s - start_s) * stretch, midi + shift)
        for onset_s, offset_s, midi in melody
        if start_s <= onset_s < start_s + 8
    ]


def match_query(library, query):
    source = MidiMelody([query]) if isinstance(query, list) else AudioStream.from_audio(query)
    return library.match(MATCHER.describe_query(source, CPU))


@pytest.fixture(scope="module")
def library():
    return build_library(MELODIES[:100])


@pytest.mark.parametrize(
    ("stretch", "shift"), [(0.5, 7), (0.8, -13), (1, 0), (1.4, 2.5), (1.8, -5)]
)
@pytest.mark.parametrize("start_s", [0, 41, 80])
def test_match_is_invariant_to_position_key_and_tempo(library, start_s, stretch, shift):
    query = extract_phrase(MELODIES[37], start_s, stretch, shift)
    expected_span = start_s + query[0].onset_s / stretch, start_s + query[-1].offset_s / stretch
    hits = match_query(library, query)
    assert hits.score.argmax() == 37
    assert (hits.start_s[37], hits.end_s[37]) == pytest.approx(expected_span, abs=0.8)


def test_match_tolerates_pitch_errors_octave_errors_drift_and_pauses(library):
    notes = np.array(extract_phrase(MELODIES[5], 30))
    notes[:, 2] += np.linspace(0, -2, len(notes))
    notes[[3, 9], 2] += [2, -12]
    notes[len(notes) // 2 :, :2] += 1.5
    assert match_query(library, [Note(*row) for row in notes]).score.argmax() == 5


@pytest.mark.parametrize("index", [3, 58, 99])
def test_sung_query_retrieves_its_song(library, index):
    query = synthesize_hum(MELODIES[index], np.random.default_rng(index))
    assert match_query(library, query).score.argmax() == index


def test_whistled_query_retrieves_its_song(library):
    onsets, _, midi = np.array(extract_phrase(MELODIES[8], 20, shift=26)).T
    midi = midi[np.searchsorted(onsets, np.arange(onsets[0], 8, 1 / 16_000), "right") - 1]
    whistle = np.sin(2 * np.pi * np.cumsum(440 * 2 ** ((midi - 69) / 12)) / 16_000)
    assert match_query(library, to_audio(0.3 * whistle, 16_000)).score.argmax() == 8


def test_only_indexed_song_is_convincing(library):
    assert match_query(library, extract_phrase(MELODIES[2], 20)).convincing
    for start_s in (0, 30, 60):
        assert not match_query(library, extract_phrase(MELODIES[100], start_s)).convincing


@pytest.mark.parametrize("song_count", [1, 5, 40])
@pytest.mark.parametrize("duration_s", [2, 5, 8])
def test_false_positive_rate_is_at_most_two_percent(song_count, duration_s):
    library, rng = build_library(MELODIES[:song_count]), np.random.default_rng(0)
    decisions = []
    for notes in MELODIES[40:100]:
        query = MATCHER.describe(MidiMelody([perturb_notes(notes[30:70], "humanized", rng)]), CPU)
        decisions.append(library.match(query[: int(duration_s * CONTOUR_RATE)]).convincing)
    assert np.mean(decisions) <= 0.02


def test_duplicate_song_does_not_count_as_runner_up():
    library = build_library([MELODIES[2], *MELODIES[:20]])
    assert match_query(library, extract_phrase(MELODIES[2], 20)).convincing


def test_song_start_prior_breaks_ties_but_does_not_override_lower_cost():
    query = extract_phrase(MELODIES[0], 40)
    altered = [note._replace(midi=note.midi + 2 * (i % 4 == 1)) for i, note in enumerate(query)]
    for second_song, expected_index in ((query, 1), (altered, 0)):
        library = build_library([MELODIES[0], second_song])
        assert match_query(library, query).score.argmax() == expected_index


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(32_000), "No pitch"),
        (np.zeros(3), "No pitch"),
        (np.random.default_rng(0).normal(0, 0.1, 64_000), "No pitch"),
        (np.sin(np.arange(6_000) / 10), "Only 0.4 s"),
        (np.sin(np.arange(64_000) / 10), "one note"),
    ],
)
def test_query_without_melody_raises_with_cause(samples, message):
    with pytest.raises(UnusableQueryError, match=message):
        MATCHER.describe_query(AudioStream.from_audio(to_audio(samples, 16_000)), CPU)


def test_scan_distances_match_naive_implementation():
    rng = np.random.default_rng(0)
    deltas, template = (rng.integers(-48, 49, size).astype(np.int16) for size in (9000, 24))
    windows = np.lib.stride_tricks.sliding_window_view(deltas, 24).astype(float)
    expected = np.abs(windows - template).sum(1) - np.abs(windows).sum(1) / 2
    prefix_sums = kernels.compute_prefix_sums(deltas)
    distances = kernels.compute_distances(deltas, prefix_sums, template, len(expected))
    assert np.abs(distances - expected).max() <= 0.5


def test_find_chorus_marks_repeated_windows():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 3))
    features[160:192] = features[320:352] = features[40:72]
    expected = np.zeros(400, bool)
    expected[np.r_[40:72, 160:192, 320:352]] = True
    assert (kernels.find_chorus(features, 4) == expected).all()
    assert not kernels.find_chorus(rng.normal(size=(400, 3)), 4).any()


def test_tied_songs_get_their_mean_rank():
    scores = score_ranking(0.5, np.array([0.9, 0.5, 0.5, 0.1]))
    assert scores == {"moa": 0.5, "mrr": 1 / 3, "top_1": 0, "top_3": 1, "top_10": 1}


def test_extreme_registers_match_each_other():
    soprano, bass = (extract_phrase(MELODIES[100], 0, shift=shift) for shift in (26, -20))
    for song, query in ((soprano, bass), (bass, soprano)):
        assert match_query(build_library([song]), query).score[0] > 0.9


def test_excerpt_with_loud_vocals_is_not_treated_as_monophonic():
    song = example(13).mixture
    library = MATCHER.library([MATCHER.describe(AudioStream.from_audio(song), CPU)])
    excerpt = to_audio(song.samples[:, 80_000:200_000], song.sample_rate)
    assert match_query(library, excerpt).score[0] > 0.8


@pytest.mark.parametrize("staccato", [False, True])
def test_excerpt_with_monophonic_instrumental_intro_matches_its_vocals(library, staccato):
    vocals = synthesize_hum(extract_phrase(MELODIES[4], 30), np.random.default_rng(0), 4.5).numpy()
    times = np.arange(16_000 * 9 + vocals.shape[1]) / 16_000
    phase = 2 * np.pi * np.cumsum(55 * 2 ** (times // 0.5 % 5 / 12)) / 16_000
    envelope = np.exp(-(12 if staccato else 2) * (times % 0.5))
    mixture = 0.2 * envelope * sum(np.sin(n * phase) / n**2 for n in range(1, 6))
    mixture[16_000 * 9 :] += vocals[0]
    assert match_query(library, to_audio(mixture, 16_000)).score.argmax() == 4
