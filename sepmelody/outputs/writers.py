"""Writers of a separated song's files. Each one stages files and returns their groups."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

lazy import torch
lazy from torch import Tensor

from sepmelody.display.player import AUDIO_CHUNK_PREFIX, AudioChunkEncoder
from sepmelody.display.player_page import PlayerPage
from sepmelody.errors import OutputError
from sepmelody.io.annotations import write_melody, write_segments
from sepmelody.io.files import translate_write_errors, write_atomically, write_bytes
from sepmelody.io.stream import AudioIdentity, AudioStream, SampleHasher, Tags
from sepmelody.outputs.manifest import PLAYER_NAME, STEM_NAMES, FileGroup, Group, Manifest
from sepmelody.outputs.staging import StagingDirectory
from sepmelody.runtime.hashing import hash_files
from sepmelody.types import Melody, Segment
lazy from sepmelody.display.plots import SpectrogramPlot
lazy from sepmelody.io.encode import AudioWriter, normalize_format

_MAX_PLAYER_HOURS = 3  # a page of 0.5 GB


def create_audio_writer(
    staging: StagingDirectory,
    stem_names: Sequence[str],
    stream: AudioStream,
    tags: Tags,
    format: str = "wav",
) -> AudioWriter:
    """Return a writer of one staged file per stem, with the rate and channels of ``stream``."""
    format = normalize_format(format)
    paths = [staging.path / f"{name}.{format}" for name in stem_names]
    stem_tags = [tags.with_stem_name(name) for name in stem_names]
    return AudioWriter(paths, format, stream, staging.output_directory / paths[0].name, stem_tags)


class SeparationWriter(ExitStack):
    """Stages a song's stems block by block, and its other files in :meth:`finish`.

    ``stream`` is not read: it provides the sample rate, channel layout and expected duration.
    """

    def __init__(
        self,
        staging: StagingDirectory,
        stream: AudioStream,
        tags: Tags,
        format: str = "wav",
        player: bool = False,
    ) -> None:
        super().__init__()
        if player:
            _check_player_duration(stream.expected_duration_s or 0)
        self._directory, self._tags, self._sample_rate = staging.path, tags, stream.sample_rate
        self._stems = create_audio_writer(staging, STEM_NAMES, stream, tags, format)
        self._vocals_hasher = SampleHasher()
        self._player_encoders = [
            AudioChunkEncoder(index, stream.sample_rate) for index in range(2) if player
        ]

    def __enter__(self) -> Self:
        self.enter_context(self._stems)
        return self

    def write(self, vocals: Tensor, accompaniment: Tensor) -> None:
        """Append a (channels, samples) block to each stem."""
        blocks = [stem.detach().to("cpu", torch.float32) for stem in (vocals, accompaniment)]
        self._stems.write(blocks)
        self._vocals_hasher.update(blocks[0])
        for encoder, block in zip(self._player_encoders, blocks, strict=False):
            _check_player_duration(self._duration_s)
            self._append_to_player(encoder.encode(block.numpy()))

    def finish(
        self, melody: Melody, segments: Sequence[Segment], plot: SpectrogramPlot | None = None
    ) -> list[FileGroup]:
        """Close the stems, stage the annotations, plot and player, and return all the files."""
        self.close()
        melody_path, segments_path = map(self._directory.joinpath, ["melody.csv", "segments.txt"])
        write_melody(melody_path, melody)
        write_segments(segments_path, segments)
        paths = [*self._stems.paths, segments_path]
        if plot is not None:
            paths.append(self._directory / "picture.png")
            write_bytes(paths[-1], plot.render_png(self._tags.title or ""))
        if self._player_encoders:
            for encoder in self._player_encoders:
                self._append_to_player(encoder.flush())
            paths.append(self._directory / PLAYER_NAME)
            page = PlayerPage(self._tags.title or "Song", self._tags.artist or "", melody)
            _write_player(paths[-1], page, paths[-1], self._duration_s)
        vocals_hash = self._vocals_hasher.hexdigest()
        result_hash = f"{vocals_hash} {hash_files([melody_path, segments_path])}"
        return [
            FileGroup(Group.STEMS, paths, result_hash, vocals_hash),
            FileGroup(Group.MELODY, [melody_path]),
        ]

    @property
    def _duration_s(self) -> float:
        return self._vocals_hasher.sample_count / self._sample_rate

    def _append_to_player(self, lines: Iterable[str]) -> None:
        path = self._directory / PLAYER_NAME
        with translate_write_errors(path), path.open("a", encoding="utf-8") as file:
            file.writelines(lines)


def update_player(
    staging: StagingDirectory,
    groups: Sequence[FileGroup],
    identity: AudioIdentity,
    create_page: Callable[[], PlayerPage],
    duration_s: float,
) -> list[FileGroup]:
    """Stage a player that shows ``create_page()``, if there is encoded audio to reuse.

    The audio comes from the player among ``groups``, or else from the output directory's player,
    provided that it is unmodified and is of the song ``identity``.
    """
    path = staging.path / PLAYER_NAME
    if any(path in files.paths for files in groups):
        _write_player(path, create_page(), path, duration_s)
        return []
    old_path = staging.output_directory / PLAYER_NAME
    entry = Manifest.read(staging.output_directory).files.get(PLAYER_NAME)
    if not (entry and entry.song_hash == identity.sample_hash and entry.matches_file(old_path)):
        return []
    _write_player(path, create_page(), old_path, duration_s)
    return [FileGroup(Group.STEMS, [path], entry.result_hash, is_update=True)]


def _write_player(path: Path, page: PlayerPage, chunks_path: Path, duration_s: float) -> None:
    """Write ``page`` around the audio chunks in ``chunks_path``, which may be ``path`` itself."""
    with (
        write_atomically(path) as partial_path,
        partial_path.open("w", encoding="utf-8", errors="replace", newline="\n") as output,
        chunks_path.open(encoding="utf-8", errors="replace") as lines,
    ):
        audio_chunks = (line for line in lines if line.startswith(AUDIO_CHUNK_PREFIX))
        output.writelines(page.render_html(audio_chunks, duration_s))


def _check_player_duration(duration_s: float) -> None:
    if duration_s > 3600 * _MAX_PLAYER_HOURS:
        raise OutputError(f"A player is limited to {_MAX_PLAYER_HOURS} hours. Omit --player.")
