"""Datasets by name, and the selection of their tracks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self

from sepmelody.datasets import directory, public, search, synthetic, ultrastar
from sepmelody.datasets.track import Track, split_by_singer
from sepmelody.errors import DatasetError, SettingsError
from sepmelody.evaluation.versioning import hash_settings
from sepmelody.runtime.hashing import hash_files, hash_json
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import PathName

type DatasetItem = Track | search.Query
DATASETS: dict[str, Callable[..., Any]] = {
    "synthetic": synthetic.generate_tracks,
    "folder": directory.load_stem_directories,
    "instrumentals": directory.load_instrumentals,
    "mir1k": public.load_mir1k,
    "musdb18": public.load_musdb18,
    "adc2004": public.load_adc2004,
    "mirex05": public.load_mirex05,
    "vocadito": public.load_vocadito,
    "charts": ultrastar.load_charts,
    "gtzan": public.load_gtzan,
    "generated_hums": search.generate_hum_queries,
    "qbsh": search.load_qbsh,
    "listed": search.load_query_list,
    "phrases": search.load_phrase_queries,
}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Tracks or queries, with the name and settings under which their results are stored."""

    name: str
    settings: Mapping[str, Any]
    tracks: Sequence[Any]
    songs: Sequence[search.SearchItem] = ()  # the library that the queries search

    def __post_init__(self) -> None:
        if not self.tracks:
            raise DatasetError(f"The dataset {self.name} has no tracks.")
        if len({track.name for track in self.tracks}) < len(self.tracks):
            raise DatasetError(f"Two tracks of the dataset {self.name} have the same name.")

    @classmethod
    def from_items(
        cls, name: str, settings: Mapping[str, Any], items: Any, split: str | None
    ) -> Self:
        """Wrap the result of a dataset's loader, and keep only the singers of ``split``."""
        songs, tracks = items if isinstance(items, search.SearchSet) else ((), list(items))
        dataset = cls(name, settings, tracks, songs)
        return dataset if split is None else replace(dataset, tracks=split_by_singer(tracks, split))

    @property
    def id(self) -> str:
        return hash_settings([self.name, self.settings])

    def get_content_key(self, item: DatasetItem) -> list[Any]:
        """Return what determines the result of ``item`` besides its own files."""
        if isinstance(item, Track):
            return []
        labels = map(list, (item.relevant_songs, item.excluded_songs))
        return [item.content_key, *labels, self._library_hash]

    def select_tracks(
        self, eligible: Sequence[DatasetItem], patterns: Any, limit: Any
    ) -> list[DatasetItem]:
        """Return the ``eligible`` tracks that match ``patterns``: ``limit`` evenly spaced ones."""
        if patterns == []:
            raise SettingsError("tracks is empty. Give names or patterns, or null for all.")
        if limit is not None and (type(limit) is not int or limit < 1):
            raise SettingsError(f"limit is {limit!r}. Use a positive number of tracks, or null.")
        if patterns is not None:
            patterns = map(str, patterns if isinstance(patterns, list) else [patterns])
            names = {name for pattern in patterns for name in self._match_names(pattern, eligible)}
            eligible = [track for track in eligible if track.name in names]
        count = min(limit or len(eligible), len(eligible))
        return [eligible[index * len(eligible) // count] for index in range(count)]

    def _match_names(self, pattern: str, eligible: Sequence[DatasetItem]) -> list[str]:
        names = [track.name for track in eligible]
        if pattern in names:
            return [pattern]
        if matches := [name for name in names if fnmatchcase(name, pattern)]:
            return matches
        if any(pattern == track.name or fnmatchcase(track.name, pattern) for track in self.tracks):
            raise DatasetError(
                f"{pattern}, or its singer, is in the weights' training data. "
                "To score it anyway, set include_trained=true."
            )
        raise DatasetError(f"No track of {self.name} is named {pattern}. The first is {names[0]}.")

    @cached_property
    def _library_hash(self) -> str:
        return hash_json([[song.name, hash_search_item(song)] for song in self.songs])


def hash_search_item(item: search.SearchItem) -> str:
    return hash_json([hash_files(item.files), item.content_key])


def open_dataset(name: str, root: PathName | None = None, **options: Any) -> Dataset:
    """Return a registered dataset, with the same stored settings as in a sweep."""
    if (loader := DATASETS.get(name)) is None:
        raise SettingsError(f"There is no dataset {name!r}. Use {', '.join(DATASETS)}.")
    split = None if has_official_split(loader) else options.pop("split", None)
    try:
        bound = inspect.signature(loader).bind(*([] if root is None else [root]), **options)
    except TypeError as error:
        raise SettingsError(f"The dataset {name}: {error}.") from error
    bound.apply_defaults()
    settings = normalize_dataset_settings({"_target_": name, "split": split, **bound.arguments})
    return Dataset.from_items(name, settings, loader(**bound.arguments), split)


def has_official_split(loader: Callable[..., Any]) -> bool:
    return "split" in inspect.signature(loader).parameters


def normalize_dataset_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a dataset's settings as they are stored: with an absolute root, and no null split."""
    settings = {key: list(v) if isinstance(v, tuple) else v for key, v in config.items()}
    if settings.get("root") is not None:
        settings["root"] = str(expand_user_path(str(settings["root"])).resolve())
    return {key: value for key, value in settings.items() if (key, value) != ("split", None)}
