"""Audio analysis: from the features of a separated song to its notes, beats, key and chords."""

from collections.abc import Sequence

from sepmelody.io.stream import Tags
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.corrections.regrid import adjust_grid
from sepmelody.transcription.features import SpectralFeatures
from sepmelody.transcription.harmony.chroma import Chroma, PitchClassFeatures
from sepmelody.transcription.harmony.estimate import estimate_harmony
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.lyrics.words import Word, get_syllable_onsets
from sepmelody.transcription.notes.features import compute_vocal_features
from sepmelody.transcription.notes.tracking import refine_notes, track_notes
from sepmelody.transcription.notes.tuning import NoteSequence
from sepmelody.transcription.rhythm.estimate import RhythmFeatures, estimate_grid
from sepmelody.transcription.rhythm.network import load_network
from sepmelody.transcription.types import SongAnalysis
from sepmelody.types import Melody, Note


def analyze_song(
    melody: Melody,
    spectral_features: SpectralFeatures,
    pitch_class_features: PitchClassFeatures,
    frame_rate: float,
    settings: ScoreSettings,
    tags: Tags,
    separator_notes: Sequence[Note] | None = None,
    words: Sequence[Word] = (),
) -> SongAnalysis:
    """Estimate the notes, the beat grid and the harmony, then refine the notes with the latter two.

    ``separator_notes``, if the separator returned any, replace both passes of note tracking.
    """
    duration_s, presence = float(melody.times[-1]), spectral_features.accompaniment_presence
    chroma = Chroma.from_features(pitch_class_features, duration_s)
    vocal_powers, _, semitones = spectral_features
    vocals = compute_vocal_features(melody, vocal_powers, frame_rate, get_syllable_onsets(words))
    if separator_notes is None:
        sequence = track_notes(vocals, chroma.tuning)
    else:
        sequence = NoteSequence.from_notes(separator_notes)

    activations = load_network().predict_activations(semitones, frame_rate)
    rhythm = RhythmFeatures(activations, sequence.notes, presence, chroma.compute_bass_novelty)
    grid = adjust_grid(estimate_grid(rhythm, settings), sequence.notes, duration_s, settings)
    user_key = Key.from_string(settings.key) if settings.key else None
    harmony = estimate_harmony(chroma, grid.beats, grid.downbeats, sequence.notes, user_key)
    if separator_notes is None:
        sequence = refine_notes(vocals, sequence, grid, harmony.compute_pitch_prior, presence)

    artist, (key, chords, key_segments) = tags.artist or "", harmony
    title = (tags.title or "Melody").removeprefix(f"{artist} - ")  # a common file name pattern
    return SongAnalysis(melody, *sequence, grid, key, title, artist, chords, words, key_segments)
