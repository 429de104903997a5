"""The contents of ``player.html``."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepmelody.display.player import bundle_assets, load_template
from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.types import Array, Melody, Note

_MIN_WIDTH, _HEIGHT, _AXIS_HEIGHT = 1000, 110, 14  # of the melody plot, in pixels
_MIN_PIXELS_PER_SECOND = 40
_C_PITCHES = range(0, 128, 12)

type TimedText = tuple[str, float, float]  # a word or a note's id, with onset and offset in seconds


@dataclass(frozen=True, eq=False)
class PlayerPage:
    """What a song's player displays. The fields after ``melody`` come from a transcription."""

    title: str
    artist: str
    melody: Melody
    notes: Sequence[Note] = ()
    bar_starts_s: Sequence[float] = ()
    lyric_lines: Sequence[Sequence[TimedText]] = ()
    score_svgs: tuple[str, str] | None = None  # for wide and for narrow screens
    cues: Sequence[TimedText] = ()
    notice: str = ""

    def render_html(self, audio_chunks: Iterable[str], duration_s: float) -> Iterator[str]:
        """Yield the page in fragments, so that ``audio_chunks`` need not fit in memory."""
        timing = {
            "bars": [round(start_s, 3) for start_s in self.bar_starts_s],
            "cues": [(note_id, round(onset_s, 3)) for note_id, onset_s, _ in self.cues],
        }
        return load_template("player.html").generate(
            page=self,
            assets=bundle_assets("song.css", "playback_cursor.js", "song.js"),
            audio_chunks=audio_chunks,
            duration_s=duration_s,
            timing=timing,
            plot=self._compute_plot_geometry(duration_s),
        )

    def _compute_plot_geometry(self, duration_s: float) -> dict[str, Any]:
        """Return the SVG paths of the F0 and the notes, and ticks at each C and each bar or 5 s."""
        melody, scale = self.melody, max(_MIN_PIXELS_PER_SECOND, _MIN_WIDTH / max(duration_s, 0.01))
        frames = np.flatnonzero(melody.voiced & (melody.f0_hz > 0))
        f0_midi = hz_to_midi(melody.f0_hz[frames].astype(float))
        low, high = np.percentile(f0_midi, [0.5, 99.5]) if len(frames) else (60, 60)
        margin = max((12 - (high - low)) / 2, 0) + 1.5
        low, high = low - margin, high + margin

        def midi_to_y(midi: Array | float) -> Any:
            return np.interp(midi, [low, high], [_HEIGHT - _AXIS_HEIGHT, 0]).round(1)

        commands = np.where(np.diff(frames, prepend=-2) > 1, "M", " ")
        points = zip(commands, melody.times[frames] * scale, midi_to_y(f0_midi), strict=True)
        time_ticks = [(f"{s // 60}:{s % 60:02}", s) for s in range(0, int(duration_s) + 1, 5)]
        ticks = list(enumerate(self.bar_starts_s, 1)) or time_ticks
        return {
            "scale": scale,
            "width": round(duration_s * scale),
            "height": _HEIGHT,
            "x_ticks": [(label, round(time_s * scale)) for label, time_s in ticks],
            "y_ticks": [(f"C{c // 12 - 1}", midi_to_y(c)) for c in _C_PITCHES if low < c < high],
            "pitch_path": "".join(f"{command}{x:.1f},{y}" for command, x, y in points),
            "notes_path": "".join(
                f"M{onset_s * scale:.1f},{midi_to_y(midi)}H{offset_s * scale:.1f}"
                for onset_s, offset_s, midi in self.notes
            ),
        }
