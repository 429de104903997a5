"""The components of self-contained HTML audio players, and the A/B player of reports."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import numpy as np
lazy import jinja2

from sepmelody.mp3 import encode_preview
from sepmelody.types import Array

# mixer.js has the same two values. Stored players depend on them, and on the chunks' attributes.
_CHUNK_S = 10
_OVERLAP_S = 0.25  # on each side of a chunk
AUDIO_CHUNK_PREFIX = "<data hidden "


class AudioChunkEncoder:
    """Encodes a stream of (channels, samples) as lines of HTML, for one track of a player.

    Each line is a complete MP3 file, so a browser decodes only the chunks that it plays.
    """

    def __init__(self, track_index: int, sample_rate: int) -> None:
        self._track_index, self._sample_rate = track_index, sample_rate
        self._hop, self._overlap = _CHUNK_S * sample_rate, round(_OVERLAP_S * sample_rate)
        self._buffer = np.zeros((0, 0), np.float32)

    def encode(self, samples: Array) -> Iterator[str]:
        """Buffer ``samples``, and yield the chunks that they complete."""
        if not len(self._buffer):
            self._buffer = np.zeros((len(samples), self._overlap), np.float32)
        self._buffer = np.concatenate([self._buffer, samples], -1)
        while self._buffer.shape[-1] >= self._hop + 2 * self._overlap:
            yield self._pop_chunk()

    def flush(self) -> Iterator[str]:
        self._buffer = np.pad(self._buffer, [(0, 0), (0, self._overlap)])
        while self._buffer.shape[-1] > 2 * self._overlap:
            yield self._pop_chunk()

    def _pop_chunk(self) -> str:
        chunk = self._buffer[:, : self._hop + 2 * self._overlap]
        self._buffer = self._buffer[:, self._hop :]
        mp3, peak = encode_preview(chunk, self._sample_rate)
        attributes = f'data-sound="{self._track_index}" data-peak="{peak}" value="{mp3}"'
        return f"{AUDIO_CHUNK_PREFIX}{attributes}></data>\n"


def render_ab_player(
    groups: Mapping[str, Mapping[str, Array]], sample_rate: int, start_s: float = 0.0
) -> str:
    """Return a player that switches between versions of one excerpt without losing its position.

    ``groups`` maps row titles to named (channels, samples) arrays, which share one gain.
    ``start_s`` is the excerpt's offset in its song. The page needs :func:`render_ab_player_assets`.
    """
    tracks = [track for group in groups.values() for track in group.values()]
    audio_chunks: list[str] = []
    for index, track in enumerate(tracks):
        encoder = AudioChunkEncoder(index, sample_rate)
        audio_chunks += [*encoder.encode(track), *encoder.flush()]
    duration_s = min(track.shape[-1] for track in tracks) / sample_rate
    return load_template("ab_player.html").render(
        groups=groups, audio_chunks=audio_chunks, start_s=start_s, duration_s=duration_s
    )


def render_ab_player_assets() -> str:
    return bundle_assets("ab_switch.js")


def bundle_assets(*names: str) -> str:
    """Inline the shared style sheet and scripts and ``names``. A file:// page cannot import."""
    sources = {".css": "", ".js": ""}
    for name in ("player.css", "mixer.js", "player.js", *names):
        sources[Path(name).suffix] += Path(__file__).with_name(name).read_text("utf-8")
    script = re.sub(r"(?m)^import .*\n", "", sources[".js"])
    return f'<style>{sources[".css"]}</style><script type="module">{script}</script>'


@cache
def load_template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("sepmelody.display")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(name)
