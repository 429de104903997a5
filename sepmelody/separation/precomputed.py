"""A separator that reads the stems that another tool wrote."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor
from torch.nn.functional import pad

from sepmelody.datasets.directory import INSTRUMENT_STEMS, find_stems, is_standard_stem
from sepmelody.dsp.resample import resample
from sepmelody.dsp.sequences import cross_correlate
from sepmelody.errors import AudioError
from sepmelody.io.decode import load
from sepmelody.io.files import has_media_suffix
from sepmelody.runtime.paths import expand_user_path
from sepmelody.separation.interface import Chunk, Estimate, Needs
from sepmelody.types import Audio, PathName

# Matches "vocals", "Song_vocals", "Song (Vocals)" and "Song_(Vocals)_model".
_VOCALS = re.compile(
    r"(?:(?P<song>.*?)[ _.-]+)??(?P<paren>\()?(?P<stem>vocals?|voice)(?(paren)\).*)", re.IGNORECASE
)
_ACCOMPANIMENT = re.compile(
    r"(.*[ _.(-])?(accompaniment|backing|instrumental|no[ _-]vocals?)(\)(?!.*vocal).*)?",
    re.IGNORECASE,
)
_INDEX_PREFIX = re.compile(r"^\d+_")  # UVR prefixes each file with its input index
_SUFFIX_PRIORITY = {".wav": 0, ".flac": 1}  # lossless formats first
_MAX_DELAY_S = 0.2
_ALIGNMENT_WINDOW_S = 20.0
_MIN_UNSCALED_GAIN = 0.8  # the least-squares gain of an unscaled stem is near 1


@dataclass(frozen=True)
class PrecomputedStems:
    """Reads each song's vocals from ``root``, as ``<song>/vocals.*`` or ``<song>_vocals.*``.

    These are the layouts of Demucs, Spleeter, Open-Unmix and UVR. For a single song, ``root`` may
    be the vocals file or its directory. The accompaniment is the mixture minus the vocals.
    """

    root: PathName

    needs = Needs(thread_safe=True)

    @property
    def stems_path(self) -> Path:
        return expand_user_path(self.root)

    def __call__(self, mixture: Audio, piece: Chunk) -> Estimate:
        path = self.find_vocals_file(piece.name, piece.path)
        vocals = resample(load(path), mixture.sample_rate)
        delay = _estimate_stem_delay(vocals, mixture)
        vocals = _remove_delay(vocals, delay)
        if (gain := _fit_stem_gain(vocals, mixture)) is None:
            raise AudioError(
                f"{path}: is not a vocal stem of {piece.name or 'the mixture'}, or is not "
                "time-aligned with it. To process it without the mixture, pass it as the input."
            )
        stems = {}
        # Only scoring uses the instrument stems, so they are not decoded without references.
        for name, stem_path in find_sibling_stems(path).items() if piece.truth else ():
            if name in INSTRUMENT_STEMS:
                stem = _remove_delay(resample(load(stem_path), mixture.sample_rate), delay)
                stem_gain = _fit_stem_gain(stem, mixture) or 1.0
                stems[name] = Audio(stem_gain * stem.samples, stem.sample_rate)
        return Estimate(Audio(gain * vocals.samples, vocals.sample_rate), stems=stems)

    def find_vocals_file(self, name: str | None, source_path: Path | None = None) -> Path:
        """Return the vocals file for the track ``name``, or for the mixture at ``source_path``."""
        if self.stems_path.is_file():
            if _ACCOMPANIMENT.fullmatch(self.stems_path.stem):
                raise AudioError(f"{self.stems_path}: is an accompaniment. Pass the vocals file.")
            return self.stems_path
        keys = [name, name and name.rpartition("/")[2]]
        if source_path is not None:  # sepmelody names a duplicate "<name> (<parent directory>)"
            parent_name = source_path.absolute().parent.name
            keys = [f"{source_path.stem} ({parent_name})", *keys, source_path.stem]
        if (path := self.match_vocals_file([*filter(None, keys), ""])) is None:
            raise AudioError(
                f"{self.stems_path}: has no vocal stem for {name or 'unnamed audio'}. "
                "Expected <song>/vocals.wav or <song>_vocals.wav, in any format."
            )
        return path

    def match_vocals_file(self, names: Iterable[str]) -> Path | None:
        """Return the vocals file of the first of ``names`` that has one. '' is an unnamed song."""
        if (name := next((name for name in names if name in self._index), None)) is None:
            return None
        path, *others = select_best_formats(self._index[name])
        if others:
            candidates = " or ".join(map(str, [path, *others]))
            raise AudioError(f"The vocal stem of {name or 'the song'} is ambiguous: {candidates}.")
        return path

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        """The vocals files for each possible song name. The key '' holds those with no name."""
        root, index = self.stems_path, dict[str, list[Path]]()
        for path in sorted(filter(has_media_suffix, root.rglob("*"))):
            if match := _VOCALS.fullmatch(path.stem):
                song = path.parent.relative_to(root) / (match["song"] or "")
                for name in {"/".join(song.parts), song.name, _INDEX_PREFIX.sub("", song.name)}:
                    index.setdefault(name, []).append(path)
        return index


def select_best_formats(paths: Iterable[Path]) -> list[Path]:
    """Return the media files among ``paths``, with one format of each, lossless if possible."""
    best: dict[Path, Path] = {}
    for path in sorted(paths, key=lambda p: (_SUFFIX_PRIORITY.get(p.suffix.lower(), 2), p)):
        if has_media_suffix(path):
            best.setdefault(path.with_suffix(""), path)
    return sorted(best.values())


def find_sibling_stems(vocals_path: Path) -> dict[str, Path]:
    """Return, as ``find_stems`` does, the files that are named like ``vocals_path``.

    Beside ``Song_vocals.wav``, only standard names such as ``Song_drums.wav`` are stems, because
    ``Song_live.wav`` may be another song.
    """
    if not (match := _VOCALS.fullmatch(vocals_path.stem)):
        return {"vocals": vocals_path}
    prefix, suffix = match.string[: match.start("stem")], match.string[match.end("stem") :]
    pattern = re.compile(f"{re.escape(prefix)}(.+){re.escape(suffix)}")
    names = {vocals_path: "vocals"}
    for path in select_best_formats(vocals_path.parent.iterdir()):
        sibling = pattern.fullmatch(path.stem)
        if sibling is None or path.stem == vocals_path.stem:
            continue
        if is_standard_stem(sibling[1]) or not (prefix or _VOCALS.fullmatch(path.stem)):
            names[path] = sibling[1]
    return find_stems(names, names.__getitem__)


def _downmix_pair(vocals: Audio, mixture: Audio) -> tuple[Tensor, Tensor]:
    length = min(vocals.samples.shape[-1], mixture.samples.shape[-1])
    return vocals.samples[:, :length].mean(0), mixture.samples[:, :length].mean(0).cpu()


def _remove_delay(stem: Audio, delay: int) -> Audio:
    return Audio(pad(stem.samples, (-delay, delay)), stem.sample_rate) if delay else stem


def _estimate_stem_delay(vocals: Audio, mixture: Audio) -> int:
    """Return a delay in samples, as of an MP3 encoder, or 0 unless its removal improves the fit."""
    stem, mix = _downmix_pair(vocals, mixture)
    max_delay = min(round(_MAX_DELAY_S * mixture.sample_rate), len(stem) // 4)
    if not max_delay:
        return 0
    radius = round(_ALIGNMENT_WINDOW_S / 2 * mixture.sample_rate)
    center = int(stem.abs().argmax())
    window = slice(max(center - radius, 0), center + radius)
    # Differencing whitens both signals, which narrows the correlation peak to one sample.
    whitened_stem, whitened_mix = (signal[window].diff().numpy() for signal in (stem, mix))
    correlation = cross_correlate(whitened_stem, whitened_mix, max_delay)
    delay = int(correlation.argmax()) - max_delay
    aligned, _ = _downmix_pair(_remove_delay(vocals, delay), mixture)
    return delay if aligned @ mix > stem @ mix else 0


def _fit_stem_gain(vocals: Audio, mixture: Audio) -> float | None:
    """Return the gain that undoes peak normalization, or None if ``vocals`` is not in ``mixture``.

    A quiet stem is never amplified: it is indistinguishable from leakage in an instrumental.
    """
    stem, mix = _downmix_pair(vocals, mixture)
    stem_norm, mix_norm = float(stem.norm()), float(mix.norm())
    if stem_norm <= 1e-3 * mix_norm:
        return 1.0
    gain = float(stem @ mix) / stem_norm**2
    if gain < min(0.3, 0.2 * mix_norm / stem_norm):
        return None
    return gain if gain < _MIN_UNSCALED_GAIN else 1.0
