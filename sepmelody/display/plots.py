"""Plots of spectrograms, notes and alignments."""

import base64
import html
import io
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
lazy from matplotlib import font_manager, pyplot
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ft2font import FT2Font
lazy from matplotlib.text import Text

from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.io.files import replace_surrogates
from sepmelody.types import Array, Melody, Note, Segment

_RENDER_LOCK = threading.Lock()  # matplotlib is not thread-safe
_DYNAMIC_RANGE_DB = 60
_MIN_HZ = 55


@dataclass(frozen=True, eq=False)
class SpectrogramPlot:
    """A mixture's spectrogram, overlaid with its melody and vocal segments."""

    power: Array  # (bins, columns), spanning duration_s
    frequencies_hz: Array
    duration_s: float
    melody: Melody
    segments: Sequence[Segment]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw on ``ax``, or on new axes, and return them."""
        ax = ax or create_axes()
        power_db = 10 * np.log10(self.power[1:] + 1e-20)
        max_db = max(float(np.percentile(power_db, 99.8)), -130)
        limits = (max_db - _DYNAMIC_RANGE_DB, max_db)
        times = np.linspace(0, self.duration_s, power_db.shape[1] + 1)
        edges = self.frequencies_hz + self.frequencies_hz[1] / 2
        ax.pcolormesh(times, edges, power_db, clim=limits, cmap="magma", rasterized=True)
        f0_hz = np.where(self.melody.voiced, self.melody.f0_hz, np.nan)
        ax.plot(self.melody.times, f0_hz, color="#19e6ff", linewidth=1.1, label="melody")
        spans = [(start, end - start) for start, end in self.segments]
        transform = ax.get_xaxis_transform()
        ax.broken_barh(spans, (0.975, 0.025), transform=transform, color="#7dff8a", label="vocal")
        ax.set(yscale="log", xlim=(0, self.duration_s), ylim=(_MIN_HZ, edges[-1]))
        octaves = [hz for hz in 110 * 2 ** np.arange(6) if hz < edges[-1]]
        ax.set_yticks(octaves, [str(hz) for hz in octaves])
        ax.tick_params(axis="y", which="minor", left=False, labelleft=False)
        ax.set(xlabel="Time (s)", ylabel="Frequency (Hz)")
        ax.legend(loc="lower right", ncols=2, fontsize="small")
        return ax

    def render_png(self, title: str = "") -> bytes:
        """Return a PNG file whose width grows with ``duration_s``."""
        figure = create_figure(float(np.clip(self.duration_s / 8, 11, 36)), 4.8)
        text = self.plot(figure.add_subplot()).set_title(
            replace_surrogates(title), parse_math=False
        )
        text.set_visible(not add_fallback_fonts(text))  # no title is better than placeholder boxes
        return render_png(figure)


def plot_piano_roll(
    notes: Sequence[Note],
    times: Array,
    bar_starts_s: Array,
    posterior: tuple[Array, Array] | None,
    tuning: float,
    ax: Axes,
) -> Axes:
    """Draw ``notes`` over ``posterior``: pitches in Hz, and (pitches, frames) probabilities."""
    onsets, offsets, midi = np.reshape(notes, (-1, 3)).T
    low, high = (midi.min() - 3, midi.max() + 3) if len(notes) else (48, 72)
    end_s = max(times[-1], 0.1)
    if posterior is not None:
        pitches = hz_to_midi(posterior[0]) - tuning
        half_step = (pitches[1] - pitches[0]) / 2
        extent = (0, end_s, pitches[0] - half_step, pitches[-1] + half_step)
        ax.imshow(np.sqrt(posterior[1]), "Greys", aspect="auto", origin="lower", extent=extent)
    ax.barh(midi, offsets - onsets, 1, onsets, color="#ff7f0e", edgecolor="#a04a00", alpha=0.45)
    ax.vlines(bar_starts_s, low, high, color="#2b7bba", linewidth=0.6)
    ax.set(xlim=(0, end_s), ylim=(low, high), xlabel="Time (s)", ylabel="MIDI pitch")
    return ax


def plot_alignment(
    song: tuple[Array, Array], query: tuple[Array, Array], title: str, ax: Axes | None
) -> Axes:
    """Draw the pitch contours ``song`` and ``query``, each a pair of times and MIDI pitches."""
    ax = ax or create_axes()
    ax.plot(*song, color="#999999", linewidth=5, label="song")
    ax.plot(*query, color="#d62728", label="query, aligned")
    ax.set(xlabel="Time in the song (s)", ylabel="MIDI pitch")
    add_fallback_fonts(ax.set_title(replace_surrogates(title), parse_math=False))
    ax.legend()
    return ax


def create_axes() -> Axes:
    """Return the axes of a new pyplot figure, which a notebook displays."""
    return pyplot.subplots(figsize=(11, 4), layout="constrained")[1]


def create_figure(width: float, height: float) -> Figure:
    """Return a figure, sized in inches, that is not registered with pyplot."""
    return Figure((width, height), dpi=100, layout="constrained")


def add_fallback_fonts(artist: Artist) -> str:
    """Give each text in ``artist`` installed fonts for the characters that its own fonts lack.

    Return the characters that no installed font has.
    """
    missing = set()
    for text in artist.findobj(Text):
        for character in dict.fromkeys(text.get_text()):
            if character.isascii() or not character.isprintable() or _has_glyph(text, character):
                continue
            if family := _find_font_family(character):
                text.set_fontfamily([*text.get_fontfamily(), family])
            else:
                missing.add(character)
    return "".join(sorted(missing))


def _has_glyph(text: Text, character: str) -> bool:
    properties = text.get_fontproperties().copy()
    for family in text.get_fontfamily():
        properties.set_family(family)
        if font_manager.get_font(font_manager.findfont(properties)).get_char_index(ord(character)):
            return True
    return False


@cache
def _find_font_family(character: str) -> str | None:
    """Search the system's fonts, because matplotlib's cache lacks those installed after it."""
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # an unreadable font, or one without outlines
            font = FT2Font(path)
            is_placeholder = "lastresort" in font.family_name.lower().replace(" ", "")
            if font.get_char_index(ord(character)) and not is_placeholder:
                font_manager.fontManager.addfont(path)
                return font.family_name
    return None


def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    add_fallback_fonts(figure)
    with _RENDER_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png")
    return buffer.getvalue()


def embed_image(image: bytes, subtype: str = "png", alt_text: str = "") -> str:
    """Return an ``<img>`` element with ``image`` as a data URI of that MIME ``subtype``."""
    data = base64.b64encode(image).decode()
    alt = html.escape(alt_text)
    return f'<img style="max-width:100%" alt="{alt}" src="data:image/{subtype};base64,{data}">'
