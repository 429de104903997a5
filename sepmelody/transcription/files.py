"""The contents of a transcription's output files and of its player page."""

from collections.abc import Sequence

from sepmelody.display.player_page import PlayerPage
from sepmelody.transcription.corrections import tables
from sepmelody.transcription.lyrics.export import format_lrc, format_ultrastar
from sepmelody.transcription.lyrics.words import group_sung_lines
from sepmelody.transcription.notation import engrave
from sepmelody.transcription.notation.arrange import Arrangement
from sepmelody.transcription.notation.midi import encode_midi
from sepmelody.transcription.types import SongAnalysis
from sepmelody.types import Note

_NARROW_PAGE_WIDTH = 1150  # for phones, in units of 0.1 mm


def format_score_files(
    analysis: SongAnalysis, layout: Arrangement, semitones: int, bends: bool, papers: Sequence[str]
) -> dict[str, str | bytes]:
    """Return the tables, the MIDI file, the lyrics files and the printable pages, by file name."""
    score, downbeats, _ = layout
    notes, words = analysis.notes, analysis.words
    bend_source = (analysis.melody, analysis.tuning) if bends else None
    files: dict[str, str | bytes] = {
        "notes.csv": tables.format_notes(analysis),
        "chords.lab": tables.format_chords(analysis.chords),
        "melody.mid": encode_midi(notes, score, downbeats, semitones, bend_source),
    }
    tags = (score.title, score.artist)
    audio_name = analysis.file_name
    if words:
        files["words.csv"] = tables.format_words(words)
        files["lyrics.lrc"] = format_lrc(words, *tags)
        files["ultrastar.txt"] = format_ultrastar(words, notes, score.tempo, *tags, audio_name)
    for paper in papers:
        pages = engrave.render_pages(score, paper)
        files[f"score-{paper}.html"] = engrave.render_html(pages, score.title, paper)
        files[f"score-{paper}.pdf"] = engrave.render_pdf(pages, *tags, paper)
    return files


def build_player_page(
    analysis: SongAnalysis, layout: Arrangement, svg: str, semitones: int
) -> PlayerPage:
    """Return the player's content. ``svg`` is the score engraved for a wide screen."""
    lines = group_sung_lines(analysis.words)
    notice = f"The score is transposed by {semitones:+} semitones. The audio is not."
    return PlayerPage(
        layout.score.title,
        layout.score.artist,
        analysis.melody,
        notes=get_tuned_notes(analysis),
        bar_starts_s=layout.downbeats.tolist(),
        lyric_lines=[[(word.text, word.onset_s, word.offset_s) for word in line] for line in lines],
        score_svgs=(svg, engrave.render_svg(layout.score, _NARROW_PAGE_WIDTH)),
        cues=layout.cues,
        notice=notice if semitones else "",
    )


def get_tuned_notes(analysis: SongAnalysis) -> list[Note]:
    """Return the notes shifted from A440 to the tuning of the recording."""
    return [note._replace(midi=note.midi + analysis.tuning) for note in analysis.notes]
