"""``python -m benchmarks.inputs SIZE ROOT [RECORDING ...]``: write the inputs of one size."""

import sys
from itertools import batched, cycle
from pathlib import Path

import numpy as np
import torch

from benchmarks.cases import DURATIONS_S, LIBRARIES
from sepmelody.datasets.search import synthesize_hum
from sepmelody.datasets.synthetic import example
from sepmelody.dsp.blocks import SampleQueue
from sepmelody.dsp.resample import resample
from sepmelody.io.decode import load
from sepmelody.io.encode import save_audio, write_stems
from sepmelody.io.midi import MidiMelody
from sepmelody.io.stream import BLOCK_SAMPLES, AudioStream
from sepmelody.retrieval.melody_matcher import MelodyMatcher
from sepmelody.retrieval.store import IndexedFile, IndexStore, SongDescriptor
from sepmelody.runtime.paths import StatSignature
from sepmelody.synth.notes import MAJOR_SCALE
from sepmelody.types import Note

_SAMPLE_RATE = 44_100
_SEED = 1000  # distinct from the seeds of the tests and the demo
_SONGS_PER_TRANSACTION = 500


def write_inputs(size: str, root: Path, *recordings: str) -> None:
    """Write mixtures with two stems each, or an index and a query, to ``root``."""
    if size in LIBRARIES:
        _write_library(*LIBRARIES[size], root)
        return
    songs = [load(path) for path in recordings]
    songs = songs or [example(60, seed=_SEED + index).mixture for index in range(4)]
    stereo = [resample(song, _SAMPLE_RATE).samples[:2].expand(2, -1) for song in songs]
    blocks = [block for samples in stereo for block in samples.split(BLOCK_SAMPLES, -1)]
    queue = SampleQueue(cycle(blocks), 2)
    for index, duration_s in enumerate(DURATIONS_S[size]):
        paths = [root / "songs" / f"{index}.wav"]
        if size != "hours":
            paths += [root / f"stems/{index}/{stem}.wav" for stem in ("vocals", "accompaniment")]
        _write_track(queue, round(duration_s * _SAMPLE_RATE), paths)


def _write_track(queue: SampleQueue, sample_count: int, paths: list[Path]) -> None:
    """Scoring time does not depend on content, so the vocal stem is the reversed mixture."""
    offsets = range(0, sample_count, BLOCK_SAMPLES)
    blocks = (queue.read(min(BLOCK_SAMPLES, sample_count - offset)) for offset in offsets)
    stems = ([block, block.flip(-1) / 2, block - block.flip(-1) / 2] for block in blocks)
    stream = AudioStream(paths[0].stem, _SAMPLE_RATE, 2, ())
    write_stems(paths, (stem_blocks[: len(paths)] for stem_blocks in stems), stream)


def _generate_notes(duration_s: int, rng: np.random.Generator) -> list[Note]:
    durations = rng.uniform(0.15, 0.3) * rng.choice([1, 1, 2, 2, 3, 4], 8 * duration_s)
    degrees = np.abs(np.cumsum(rng.integers(-2, 3, len(durations))) % 20 - 10)
    midi, offsets = 55 + 12 * (degrees // 7) + np.take(MAJOR_SCALE, degrees % 7), durations.cumsum()
    is_note = (offsets < duration_s) & (rng.random(len(offsets)) < 0.9)
    rows = np.column_stack([offsets - durations, offsets, midi])[is_note]
    return list(map(Note._make, rows.tolist()))


def _write_library(song_count: int, duration_s: int, root: Path) -> None:
    matcher, store = MelodyMatcher(), IndexStore(root / "index")
    store.create_if_missing()
    for indices in batched(range(song_count), _SONGS_PER_TRANSACTION, strict=False):
        rows = []
        for index in indices:
            rng = np.random.default_rng([_SEED, index])
            notes = _generate_notes(duration_s, rng)
            data = matcher.describe(MidiMelody([notes]), torch.device("cpu")).tobytes()
            file = IndexedFile(root / f"{index}.mid", str(index), StatSignature(0, 0, 0))
            rows.append((file, SongDescriptor(matcher.kind, None, data)))
        store.add_files(rows)
    save_audio(root / "hum.wav", synthesize_hum(notes, rng))


if __name__ == "__main__":
    write_inputs(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
