"""Preprocessing, augmentation and rendering of the training mixtures."""

import multiprocessing
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import generate_tone, write_wav
from scipy.signal import hilbert

from sepmelody.datasets.directory import load_stem_directories
from sepmelody.dsp.resample import resample_array
from sepmelody.errors import DatasetError, SepmelodyError
from sepmelody.melody.monophonic import label_monophonic_pitch
from sepmelody.metrics.separation import compute_sdr
from sepmelody.settings import TrainSettings
from sepmelody.training.augmentation.codecs import CODECS, transcode
from sepmelody.training.augmentation.mixture_spec import Bus, MixtureSpec, MixtureSpecSampler
from sepmelody.training.augmentation.renderer import MixtureSpecBatch, render_batch
from sepmelody.training.augmentation.synthetic_sources import (
    generate_harmonies,
    shift_pitch,
    sustain_vowels,
)
from sepmelody.training.augmentation.transforms import AugmentedSource
from sepmelody.training.data import TrainingData
from sepmelody.training.recordings import (
    HOP_LENGTH,
    SAMPLE_RATE,
    Recording,
    SourceType,
    WeightedPool,
    build_sample_buffer,
)

CPU = torch.device("cpu")
SETTINGS = TrainSettings(batch=30, frames=100)
INSTRUMENT_TYPES = {SourceType.INSTRUMENT, SourceType.SYNTHETIC_INSTRUMENT}
VOCAL_TYPES = {
    SourceType.VOCALS,
    SourceType.RESYNTHESIZED_VOCALS,
    SourceType.SYNTHETIC_VOCALS,
    SourceType.HARMONIZED_LEAD,
    SourceType.HARMONY,
}


def create_sine_recording(frequency_hz, duration_s, group="a"):
    samples = generate_tone(duration_s, SAMPLE_RATE, frequency_hz=frequency_hz)
    return Recording.from_samples(SourceType.VOCALS, samples, SAMPLE_RATE, None, group=group)


def index_recordings(*recordings):
    shapes = [recording.samples.shape for recording in recordings]
    return build_sample_buffer(recordings, shapes, CPU)


def sample_specs(dataset, spec_count, frame_count):
    sampler = MixtureSpecSampler(dataset.sources, frame_count, np.random.default_rng(0))
    return [sampler.sample_spec() for _ in range(spec_count)]


def render_solo(source, sample_buffer):
    """Return the source's mono samples at 16 kHz, and its pitch labels."""
    buses = Bus([source]), Bus(), Bus([source.apply_gain(-200)])
    spec = MixtureSpec(*buses, source.f0_hz[:-1], -20, -200, SAMPLE_RATE, is_mono=True)
    batch = render_batch(MixtureSpecBatch.from_specs([spec]), sample_buffer)
    return batch.vocals[0, 0].numpy(), batch.f0_hz[0].numpy()


def compute_pitch_errors(samples, f0_hz):
    """Return the errors in semitones of labels with a 20 ms hop, for samples at 16 kHz."""
    tracked_hz = label_monophonic_pitch(samples, 16_000, 320, 97)[: len(f0_hz)]
    voiced = (tracked_hz > 0) & (f0_hz > 0)
    return np.abs(12 * np.log2(tracked_hz[voiced] / f0_hz[voiced]))


def synthesize_vowel(f0_hz, formant_hz=1000):
    """Return a harmonic tone with one formant, for a pitch in each frame."""
    f0_hz = np.repeat(f0_hz, HOP_LENGTH)
    harmonics_hz = np.arange(1, 30)[:, None] * f0_hz
    amplitudes = 1 / (1 + ((harmonics_hz - formant_hz) / 250) ** 2)
    phases = 2 * np.pi * harmonics_hz.cumsum(1) / SAMPLE_RATE
    return (amplitudes * np.cos(phases)).sum(0).astype(np.float32)


@pytest.fixture(scope="module")
def dataset(stems, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unpaired")
    flute = write_wav(directory / "flute.wav", generate_tone(2, frequency_hz=700), subtype="PCM_24")
    tracks = load_stem_directories(stems)
    data = TrainingData.from_paths(tracks, {SourceType.INSTRUMENT: [flute]})
    data = data.hold_out_tracks([tracks[2].name])
    return data.load_datasets(directory / "cache", SETTINGS, 0, CPU)[0]


@pytest.fixture(scope="module")
def specs(dataset):
    return sample_specs(dataset, 800, 100)


@pytest.fixture(scope="module")
def staccato_notes():
    """A source with 400 ms notes and 100 ms rests, and its sample buffer."""
    voiced = np.arange(400) % 50 < 40
    samples = generate_tone(4, SAMPLE_RATE, frequency_hz=400) * voiced.repeat(HOP_LENGTH)
    sample_buffer, (entry,) = index_recordings(
        Recording.from_samples(SourceType.VOCALS, samples, SAMPLE_RATE, 400.0 * voiced, group="a")
    )
    return AugmentedSource.from_entry(entry, 200, np.ones(301)), sample_buffer


@pytest.fixture(scope="module")
def sustained_note():
    """A source with a constant pitch of 800 Hz, and its sample buffer."""
    recording = replace(create_sine_recording(800, 4), f0_hz=np.full(400, 800.0))
    sample_buffer, (entry,) = index_recordings(recording)
    return AugmentedSource.from_entry(entry, 200, np.ones(201)), sample_buffer


def test_pitch_labels_of_clean_vocals_match_reference(song):
    f0_hz = label_monophonic_pitch(song.vocals.numpy()[0], 16_000, 160)[:-1]
    reference_hz = song.melody.f0_hz
    is_labeled = (f0_hz > 0) & (reference_hz > 0)
    assert is_labeled.sum() > 0.85 * (reference_hz > 0).sum() and not (f0_hz[:150] != 0).any()
    assert np.mean(np.abs(np.log2(f0_hz[is_labeled] / reference_hz[is_labeled])) < 1 / 24) > 0.97


def test_pitch_labels_match_augmented_lead(dataset):
    solos = []
    for spec in sample_specs(dataset, 40, 200):
        # The tracker would find the common fundamental of a chord, or of subharmonics.
        lead = [replace(source, am_depth=0.0) for source in spec.vocals.sources[:1]]
        solos.append(spec._replace(vocals=spec.vocals._replace(sources=lead)))
    batch = render_batch(MixtureSpecBatch.from_specs(solos), dataset.sample_buffer)
    pairs = zip(batch.vocals[:, 0].numpy(), batch.f0_hz.numpy(), strict=True)
    errors = np.concatenate([compute_pitch_errors(*pair) for pair in pairs])
    assert np.median(errors) < 0.1 and np.mean(errors < 0.5) > 0.95


def test_batch_is_deterministic_in_step(dataset):
    first, second = dataset.iter_batches([0, 0])
    assert torch.equal(first.mixture, second.mixture)


def test_workers_yield_same_batches_and_exit_on_close(dataset):
    dataset, children = replace(dataset, batch_size=2), set(multiprocessing.active_children())
    batches = dataset.iter_batches(range(3, 10**9), worker_count=1)
    for expected in dataset.iter_batches(range(3, 8)):
        torch.testing.assert_close(next(batches), expected, atol=0, rtol=0, equal_nan=True)
    assert set(multiprocessing.active_children()) > children
    batches.close()
    assert set(multiprocessing.active_children()) == children


def test_source_sampler_contains_no_samples(dataset):
    assert len(pickle.dumps(dataset.sources)) < 0.1 * dataset.sample_buffer.nbytes


def test_build_sample_buffer_releases_each_recording():
    references, live_counts = [], []

    def generate_recordings():
        for _ in range(4):
            recording = create_sine_recording(200, 1)
            references.append(weakref.ref(recording.samples))
            live_counts.append(sum(reference() is not None for reference in references))
            yield recording

    _, entries = build_sample_buffer(generate_recordings(), [(1, SAMPLE_RATE)] * 4, CPU)
    assert len(entries) == 4 and max(live_counts) == 2
    assert all(reference() is None for reference in references)


def test_every_fourth_batch_has_fewer_longer_mixtures(dataset):
    batches = replace(dataset, batch_size=6, frame_count=32).iter_batches(range(2, 5))
    assert [batch.f0_hz.shape for batch in batches] == [(6, 32), (2, 96), (6, 32)]


def test_groups_are_sampled_by_square_root_of_duration():
    recordings = [create_sine_recording(200, 1, group) for group in ["long"] * 9 + ["short"]]
    pool, rng = WeightedPool(index_recordings(*recordings)[1]), np.random.default_rng(0)
    groups = [pool.sample_entry(rng).recording.group for _ in range(4000)]
    assert groups.count("short") / len(groups) == pytest.approx(1 / 4, abs=0.02)


@pytest.mark.parametrize("speed", [0.6, 1.0, 1.37, 3.9])
def test_render_batch_applies_speed_position_pan_and_level(speed):
    sample_buffer, (entry,) = index_recordings(create_sine_recording(500, 0.3))  # it wraps around
    vocals = Bus([AugmentedSource.from_entry(entry, 7.25, np.full(101, speed)).apply_pan(0.5)])
    accompaniment = Bus([AugmentedSource.from_entry(entry, 0, np.ones(101))])
    spec = MixtureSpec(vocals, Bus(), accompaniment, np.zeros(100), -20, -200, SAMPLE_RATE, False)
    batch = render_batch(MixtureSpecBatch.from_specs([spec]), sample_buffer)
    times_s = 0.0725 + speed * (np.arange(SAMPLE_RATE - 1) / SAMPLE_RATE - 0.5)
    gains = 2 * np.array([np.cos(3 * np.pi / 8), np.sin(3 * np.pi / 8)])
    expected = np.outer(gains, np.sin(1000 * np.pi * times_s))
    assert compute_sdr(expected, batch.wideband_vocals[0].numpy()) > 45
    assert compute_sdr(expected[:, :-1:2], batch.vocals[0].numpy()) > 25
    accompaniment_power = (batch.wideband_mixture - batch.wideband_vocals).square().mean()
    assert accompaniment_power == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_portamento_is_at_note_boundaries_and_labeled(staccato_notes, seed):
    source, sample_buffer = staccato_notes
    source = source.add_portamento(np.random.default_rng(seed))
    semitones, note_frames = np.abs(12 * np.log2(source.speed)), source.positions % 50
    assert semitones.max() > 3 and semitones[(note_frames > 17) & (note_frames < 23)].max() < 1.2
    assert np.mean(compute_pitch_errors(*render_solo(source, sample_buffer)) < 0.5) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_gate_switches_in_rest_and_muted_frames_are_unvoiced(staccato_notes, seed):
    source, sample_buffer = staccato_notes
    gated = source.apply_random_gate(np.random.default_rng(seed))
    assert source.power[np.flatnonzero(np.diff(gated.gain > 0))].max() < 1e-6
    samples, f0_hz = render_solo(gated, sample_buffer)
    is_muted = gated.gain[:-1:2] == 0
    assert is_muted.sum() > 10 and not f0_hz[is_muted].any()
    assert np.abs(samples[::320][is_muted]).max() < 0.01


def test_vibrato_labels_have_no_time_offset(sustained_note):
    source, sample_buffer = sustained_note
    source = source.bend_pitch(1.5 * np.sin(0.4 * np.arange(201)))
    samples, f0_hz = render_solo(source, sample_buffer)
    cycles, centers = np.unwrap(np.angle(hilbert(samples))) / (2 * np.pi), 320 * np.arange(10, 90)
    instantaneous_hz = 100 * (cycles[centers + 80] - cycles[centers - 80])
    assert np.abs(12 * np.log2(instantaneous_hz / f0_hz[10:90])).max() < 0.03


def test_amplitude_modulation_adds_subharmonics(sustained_note):
    source, sample_buffer = sustained_note
    samples, f0_hz = render_solo(replace(source, am_depth=np.full(201, 0.6)), sample_buffer)
    spectrum = np.abs(np.fft.rfft(samples[8000:24_000]))
    assert spectrum[[400, 1200]] / spectrum[800] == pytest.approx([0.3, 0.3], abs=0.02)
    assert (f0_hz == 800).all()


def test_growl_preserves_power_and_has_unknown_pitch(sustained_note):
    source, sample_buffer = sustained_note
    growl = source.add_growl(np.random.default_rng(0))
    clean_power = np.abs(np.fft.rfft(render_solo(source, sample_buffer)[0])) ** 2
    growl_power = np.abs(np.fft.rfft(render_solo(growl, sample_buffer)[0])) ** 2
    assert growl_power.sum() == pytest.approx(clean_power.sum(), rel=0.1)
    assert growl_power[1590:1610].sum() < 0.5 * growl_power.sum()
    assert np.isnan(growl.audible_f0_hz).all()


@pytest.mark.parametrize("speed", [0.8, 1.25])
def test_match_spectrum_equalizes_spectral_tilt(speed):
    noise = np.fft.rfft(np.random.default_rng(0).standard_normal(3 * SAMPLE_RATE))
    frequencies_hz = np.fft.rfftfreq(3 * SAMPLE_RATE, 1 / SAMPLE_RATE).clip(100)
    signals = [np.fft.irfft(noise * frequencies_hz**slope)[None] for slope in (-0.7, -1.2)]
    recordings = [
        Recording.from_samples(SourceType.INSTRUMENTAL, signal, SAMPLE_RATE, None, group="a")
        for signal in signals
    ]
    sample_buffer, entries = index_recordings(*recordings)

    def measure_tilt_db(entry, amount):
        source = AugmentedSource.from_entry(entry, 150, np.full(101, speed)).match_spectrum(amount)
        power = np.abs(np.fft.rfft(render_solo(source, sample_buffer)[0])) ** 2
        return 10 * np.log10(power[3000:5000].mean() / power[200:400].mean())

    assert measure_tilt_db(entries[0], 0) - measure_tilt_db(entries[1], 0) > 10
    assert [measure_tilt_db(entry, 1) for entry in entries] == pytest.approx([-19, -19], abs=1.5)


@pytest.mark.parametrize(("frequency_hz", "expected_hz"), [(415, 440), (905, 880), (240, 220)])
def test_match_chroma_tunes_to_transposed_lead(frequency_hz, expected_hz):
    _, entries = index_recordings(*(create_sine_recording(hz, 2) for hz in (400, frequency_hz)))
    lead = AugmentedSource.from_entry(entries[0], 100, np.full(101, 1.1))
    source = AugmentedSource.from_entry(entries[1], 100, np.ones(101))
    assert frequency_hz * source.match_chroma(lead).speed == pytest.approx(expected_hz, rel=0.012)


@pytest.mark.parametrize(
    ("bus_name", "source_types"), [("vocals", VOCAL_TYPES), ("lead_instruments", INSTRUMENT_TYPES)]
)
def test_vocals_and_lead_instruments_both_receive_effects(specs, bus_name, source_types):
    buses = [bus for spec in specs if (bus := getattr(spec, bus_name)).sources]
    sources = [source for bus in buses for source in bus.sources]
    assert {source.entry.recording.source_type for source in sources} <= source_types
    effects = [(len(bus.sources) > 1, bus.reverb_gain > 0, bus.delay_gain > 0) for bus in buses]
    frequencies = np.mean(effects, 0)
    assert (frequencies > 0.1).all() and (frequencies < 0.8).all()


def test_instrumental_mixtures_are_unvoiced(specs):
    instrumentals = [spec for spec in specs if not spec.vocals.sources]
    assert len(instrumentals) > 0.05 * len(specs)
    assert not any(spec.f0_hz.any() for spec in instrumentals)


def test_synthetic_vocals_usually_have_their_aligned_accompaniment(specs):
    song_count, offsets = 0, []
    for spec in specs:
        for lead in spec.vocals.sources[:1]:
            stem, song = spec.accompaniment.sources[0], lead.entry.recording.song
            song_count += song.startswith("generated")
            if song.startswith("generated") and stem.entry.recording.song == song:
                offsets.append(np.abs(lead.positions - stem.positions).max())
    assert len(offsets) > 0.6 * song_count > 5
    assert np.median(offsets) < 1e-6


def test_harmony_parts_are_aligned_with_their_lead(specs):
    delays = []
    for spec in specs:
        for part in spec.vocals.sources[1:2]:
            lead = spec.vocals.sources[0]
            if part.entry.recording.source_type is SourceType.HARMONY:
                assert part.entry.recording.song == lead.entry.recording.song
                delays.append(np.abs(part.positions - lead.positions).max())
    assert len(delays) > 0.05 * len(specs) and max(delays) < 8


def test_unison_takes_share_one_recording_at_equal_gain(specs):
    # Other vocals have at most 8 sources: the lead, a choir of 5, and 2 doubles for widening.
    ensembles = [spec.vocals.sources for spec in specs if len(spec.vocals.sources) > 8]
    assert len(ensembles) > 0.01 * len(specs)
    for lead, *takes in ensembles:
        assert all(take.entry is lead.entry and (take.gain == lead.gain).all() for take in takes)
        assert len({take.positions[0] for take in takes}) == len(takes)


def test_band_limit_applies_to_vocals_and_accompaniment(dataset, specs):
    limited = [spec for spec in specs if spec.cutoff_hz < 3500 and spec.vocals.sources]
    assert limited
    batch = render_batch(MixtureSpecBatch.from_specs(limited), dataset.sample_buffer)
    signals = torch.stack([batch.wideband_vocals, batch.wideband_mixture - batch.wideband_vocals])
    power = torch.fft.rfft(signals * torch.hann_window(signals.shape[-1])).abs().square().sum(2)
    assert (power[..., 3510:].sum(-1) < 1e-6 * power.sum(-1)).all()  # the bins are 1 Hz apart
    for spec in limited:
        sources = [*spec.vocals.sources, *spec.accompaniment.sources]
        assert all(source.eq_gains[0] < 0.1 * source.eq_gains.max() for source in sources)


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("codec", CODECS)
def test_transcode_is_lossy_and_has_no_delay(song, codec, channel_count):
    samples = resample_array(song.mixture.numpy()[:channel_count, :32_000], 16_000, SAMPLE_RATE)
    assert 10 < compute_sdr(samples, transcode(samples, codec, 0.5)) < 60


def test_sustain_vowels_extends_note_and_preserves_pitch():
    labels_hz = np.r_[np.zeros(10), np.full(40, 233.0)]
    recording = replace(create_sine_recording(233, 0.5), f0_hz=labels_hz)
    samples, f0_hz = sustain_vowels(recording, 600, np.random.default_rng(0))
    assert np.convolve(f0_hz > 0, np.ones(150), "valid").max() == 150
    samples = resample_array(samples, SAMPLE_RATE, 16_000)
    assert np.median(compute_pitch_errors(samples, f0_hz[::2])) < 0.15


@pytest.mark.parametrize("semitones", [-7, -3, 4, 7])
def test_shift_pitch_reaches_target_and_preserves_formant_and_power(semitones):
    f0_hz = np.full(100, 160.0)
    samples, target_hz = synthesize_vowel(f0_hz), f0_hz * 2 ** (semitones / 12)
    shifted = shift_pitch(samples, f0_hz, target_hz)
    power = np.abs(np.fft.rfft(shifted * np.hanning(len(shifted)))) ** 2  # in bins of 1 Hz
    harmonic_numbers = np.arange(len(power)) / target_hz[0]
    is_harmonic = np.abs(harmonic_numbers - harmonic_numbers.round()) < 0.02
    assert power[is_harmonic].sum() > 0.99 * power.sum()
    assert np.average(np.arange(len(power)), weights=power) == pytest.approx(1000, rel=0.05)
    assert shifted.std() == pytest.approx(samples.std(), rel=0.05)


def test_shift_pitch_leaves_unvoiced_frames_unchanged():
    f0_hz = np.repeat([0, 200, np.nan], 30)
    samples = np.random.default_rng(0).normal(size=90 * HOP_LENGTH).astype(np.float32)
    is_changed = (shift_pitch(samples, f0_hz, 1.25 * f0_hz) != samples).reshape(90, -1).any(1)
    assert np.flatnonzero(is_changed).tolist() == list(range(29, 61))  # with the crossfades


@pytest.mark.parametrize("seed", range(3))
def test_generate_harmonies_labels_three_distinct_parts(seed):
    f0_hz = np.repeat(220 * 2 ** (np.array([0, 2, 4, 5, 7]) / 12), 40)
    parts = list(generate_harmonies(synthesize_vowel(f0_hz), f0_hz, np.random.default_rng(seed)))
    for samples, labels_hz in parts:
        errors = compute_pitch_errors(resample_array(samples, SAMPLE_RATE, 16_000), labels_hz[::2])
        assert len(errors) > 60 and np.median(errors) < 0.1
    median_midi = sorted(np.median(12 * np.log2(labels_hz)) for _, labels_hz in parts)
    assert len(parts) == 3 and np.diff(median_midi).min() > 2


def test_missing_path_raises(stems, tmp_path):
    paths = {SourceType.VOCALS: [tmp_path / "missing"]}
    with pytest.raises(DatasetError, match="missing is neither"):
        TrainingData.from_paths(load_stem_directories(stems), paths)


def test_file_with_two_source_types_raises(stems, tmp_path):
    solo = write_wav(tmp_path / "solo.wav", generate_tone(1))
    paths = {SourceType.VOCALS: [solo], SourceType.INSTRUMENT: [tmp_path]}
    with pytest.raises(DatasetError, match=r"solo\.wav is given both as voice and as instrument"):
        TrainingData.from_paths(load_stem_directories(stems), paths)


def test_empty_path_raises_instead_of_using_working_directory(stems, monkeypatch):
    monkeypatch.chdir(stems)
    with pytest.raises(SepmelodyError, match="empty"):
        TrainingData.from_paths(load_stem_directories(stems), {SourceType.VOCALS: [""]})
