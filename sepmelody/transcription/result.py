"""The result of transcription. Only its audio and plotting methods import torch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

lazy import torch
lazy from matplotlib.axes import Axes

from sepmelody.errors import SettingsError
from sepmelody.io.annotations import format_melody_csv
from sepmelody.io.stream import AudioIdentity, Tags
from sepmelody.outputs.manifest import FileGroup, Group, Provenance
from sepmelody.outputs.staging import StagingDirectory, stage_outputs
from sepmelody.outputs.writers import update_player
from sepmelody.runtime.hashing import hash_json
from sepmelody.settings import BackingSettings, ScoreSettings
from sepmelody.transcription.corrections.analysis_json import AnalysisFile
from sepmelody.transcription.corrections.regrid import adjust_grid
from sepmelody.transcription.corrections.tables import replace_chords, replace_notes
from sepmelody.transcription.files import build_player_page, format_score_files, get_tuned_notes
from sepmelody.transcription.harmony.chords import Chord
from sepmelody.transcription.lyrics.words import Word, assign_lyrics
from sepmelody.transcription.notation.arrange import Arrangement, Cue, arrange_score
from sepmelody.transcription.notation.engrave import render_svg
from sepmelody.transcription.notation.musicxml import format_musicxml
from sepmelody.transcription.notation.score import Score
from sepmelody.transcription.rhythm.grid import BeatGrid
from sepmelody.transcription.rhythm.quantization import select_quantizable_notes
from sepmelody.transcription.types import SongAnalysis
from sepmelody.types import Array, Audio, Melody, Note, PathName
lazy from sepmelody.display import plots
lazy from sepmelody.separation.result import Separation
lazy from sepmelody.synth.instruments import render_melody
lazy from sepmelody.synth.oscillator import SAMPLE_RATE
lazy from sepmelody.transcription.backing import BackingRenderer, open_backing_file, open_stems

log = logging.getLogger(__name__)

type _LazySeparation = Separation  # a field annotation would resolve the lazy import


@dataclass(frozen=True, eq=False, repr=False)
class Transcription:
    """A song's notes and score. In a notebook it displays the score and plays the notes."""

    analysis: SongAnalysis
    settings: ScoreSettings
    separation: _LazySeparation | None = None
    identity: AudioIdentity = AudioIdentity()
    # The files that were loaded, each with the original values of the fields that it overrides.
    input_files: Mapping[Path, Mapping[str, Any]] = field(default_factory=dict)
    provenance: Provenance | None = None  # None inherits that of the directory's existing score

    @property
    def melody(self) -> Melody:
        return self.analysis.melody

    @property
    def notes(self) -> Sequence[Note]:
        """The notes in seconds and integer MIDI numbers, untransposed."""
        return self.analysis.notes

    @property
    def sung_midi(self) -> Array:
        """Each note's measured pitch, before tuning correction and rounding."""
        return self.analysis.measured_midi

    @property
    def tuning(self) -> float:
        """The song's deviation from A440, in semitones."""
        return self.analysis.tuning

    @property
    def intoned_notes(self) -> list[Note]:
        """The notes with the singer's intonation, limited to 49 cents from the notated pitch."""
        return self.analysis.notes_with_intonation

    @property
    def chords(self) -> Sequence[Chord]:
        """The chords in seconds, untransposed."""
        return self.analysis.chords

    @property
    def words(self) -> Sequence[Word]:
        """The aligned words in seconds. Empty unless lyrics were passed."""
        return self.analysis.words

    @property
    def beats(self) -> Array:
        """Beat times in seconds. In compound time, a beat is a dotted quarter."""
        beats = self._grid.beats
        return beats[(beats >= 0) & (beats <= self.analysis.duration_s)]

    @property
    def downbeats(self) -> Array:
        """Bar start times in seconds, from the score's first bar to the end of the song."""
        return self._arrangement.downbeats

    @property
    def score(self) -> Score:
        """The lead sheet, with its ``title``, ``artist``, ``tempo``, ``metre`` and ``key``."""
        return self._arrangement.score

    @property
    def cues(self) -> Sequence[Cue]:
        """Each printed note's id in ``svg`` and ``musicxml``, with its times in the recording."""
        return self._arrangement.cues

    @cached_property
    def musicxml(self) -> str:
        return format_musicxml(self.score)

    @cached_property
    def svg(self) -> str:
        return render_svg(self.score)

    def corrected(
        self,
        *,
        notes: Sequence[Note] | None = None,
        chords: Sequence[Chord] | None = None,
        **score: Any,
    ) -> Transcription:
        """Return a copy with other notes, chords or score settings, without a new analysis."""
        analysis = self.analysis if notes is None else replace_notes(self.analysis, notes)
        analysis = analysis if chords is None else replace_chords(analysis, chords)
        overrides = {"notes.csv": notes, "chords.lab": chords}
        inputs = {p: v for p, v in self.input_files.items() if overrides.get(p.name) is None}
        settings = replace(self.settings, **score)
        return replace(self, analysis=analysis, settings=settings, input_files=inputs)

    def backing(self, *, speed: float = 1.0, guide: bool = False) -> Audio:
        """Return the accompaniment in the score's key. ``guide`` adds the vocals at -12 dB."""
        settings = BackingSettings(transpose=self.settings.transpose, speed=speed, guide=guide)
        blocks: list[torch.Tensor] = []
        with open_stems(self._stem_source) as (vocals, accompaniment):
            renderer = BackingRenderer(accompaniment, settings, blocks.extend)
            renderer.add_streams(vocals, accompaniment)
        renderer.flush()
        return Audio(torch.cat(blocks, -1), accompaniment.sample_rate)

    def save(
        self,
        folder: PathName,
        *,
        bends: bool = False,
        paper: str | Sequence[str] | None = None,
        backing: bool = False,
        speed: float = 1.0,
        guide: bool = False,
        player: bool = False,
    ) -> None:
        """Write the files of ``sepmelody transcribe`` directly into the directory ``folder``.

        A conflicting file that was edited or written by another program is moved to ``kept/``,
        unless this transcription was loaded from it. ``player`` also writes the stems.
        """
        if player and self.separation is None:
            raise SettingsError("player=True requires the stems. Transcribe the song again.")
        settings = BackingSettings(transpose=self.settings.transpose, speed=speed, guide=guide)
        with stage_outputs(folder, self.input_files) as staging:
            separation = self.separation if player else None
            groups = separation.write_files(staging, player=True) if separation else []
            groups += self.write_files(staging, groups, bends=bends, paper=paper)
            if backing or speed != 1 or guide:
                tags = Tags(self.score.title, self.score.artist)
                with (
                    open_stems(self._stem_source) as stems,
                    open_backing_file(staging, stems[1], tags, settings) as (renderer, group),
                ):
                    renderer.add_streams(*stems)
                groups.append(group)
            staging.commit(groups, self.identity, self.provenance)

    def write_files(
        self,
        staging: StagingDirectory,
        stem_groups: Sequence[FileGroup] = (),
        *,
        bends: bool = False,
        paper: str | Sequence[str] | None = None,
    ) -> list[FileGroup]:
        """Stage the score files, and update the player of ``stem_groups`` or of the directory."""
        analysis, semitones = self.analysis, self.settings.transpose
        papers = [paper] if isinstance(paper, str) else paper or []
        files = format_score_files(analysis, self._arrangement, semitones, bends, papers)
        files |= {"score.musicxml": self.musicxml, "score.svg": self.svg}
        melody_files = {"melody.csv": format_melody_csv(self.melody)}
        original = analysis
        for path in filter(staging.would_replace, self.input_files):
            files.pop(path.name, None)
            melody_files.pop(path.name, None)
            original = replace(original, **self.input_files[path])  # keeps edits reversible
        files["analysis.json"] = AnalysisFile(original, self.settings, bends).to_json()
        page = partial(build_player_page, analysis, self._arrangement, self.svg, semitones)
        return [
            staging.write_group(Group.MELODY, melody_files),
            staging.write_group(Group.SCORE, files, hash_json(self.musicxml)),
            # This empty group invalidates an existing backing track in another key.
            FileGroup(Group.BACKING, (), str(BackingSettings(transpose=semitones).semitones)),
            *update_player(staging, stem_groups, self.identity, page, analysis.duration_s),
        ]

    def play(self) -> Audio:
        """Synthesize the notes, with the recording's tuning and timing."""
        samples = render_melody(get_tuned_notes(self.analysis), self.analysis.duration_s)
        return Audio(torch.from_numpy(samples)[None], SAMPLE_RATE)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the notes and barlines as a piano roll over the pitch posterior."""
        posterior = None
        if self.separation is not None:
            posterior = self.separation.pitches_hz.numpy(), self.separation.posterior.numpy()
        times = self.melody.times
        ax = ax or plots.create_axes()
        return plots.plot_piano_roll(self.notes, times, self.downbeats, posterior, self.tuning, ax)

    @cached_property
    def _grid(self) -> BeatGrid:
        return adjust_grid(self.analysis.grid, self.notes, self.analysis.duration_s, self.settings)

    @cached_property
    def _arrangement(self) -> Arrangement:
        analysis, finest = self.analysis, self.settings.finest
        if finest is not None:
            indices = select_quantizable_notes(self.notes, self._grid, finest)
            notes = [self.notes[index] for index in indices]
            analysis = replace(analysis, notes=notes, measured_midi=analysis.measured_midi[indices])
            if omitted_count := len(self.notes) - len(notes):
                log.warning("finest=%d omits %d notes from the score.", finest, omitted_count)
        lyrics = assign_lyrics(self.words, analysis.notes)
        return arrange_score(analysis, self._grid, lyrics, self.settings)

    @property
    def _stem_source(self) -> Separation | Path | None:
        return self.separation or next((path.parent for path in self.input_files), None)

    def _repr_html_(self) -> str:
        figure = plots.create_figure(11, 4)
        self.plot(figure.add_subplot())
        html = plots.embed_image(self.svg.encode(), "svg+xml")
        html += plots.embed_image(plots.render_png(figure))
        html += f"<p>Notes<br>{self.play()._repr_html_()}</p>"
        if self.separation is not None:
            html += f"<p>Vocals<br>{self.separation.vocals._repr_html_()}</p>"
        return html

    def __str__(self) -> str:
        score = self.score
        return f"{len(self.notes)} notes, {score.key}, {score.metre}, {score.tempo:.0f} bpm"

    def __repr__(self) -> str:
        return f"Transcription({self})"
