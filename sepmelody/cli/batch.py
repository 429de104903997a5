"""The batch loop of ``separate`` and ``transcribe``: output directories, progress and failures."""

import logging
import math
from argparse import Namespace
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from sepmelody import errors
from sepmelody.io.decode import open_audio
from sepmelody.io.files import has_media_suffix
from sepmelody.io.stream import AudioStream
from sepmelody.outputs.directories import (
    InputFile,
    claim_directory,
    find_inputs,
    find_stored_stems,
    is_up_to_date,
)
from sepmelody.outputs.manifest import FileGroup, StoredStems
from sepmelody.outputs.staging import StagingDirectory, stage_outputs
from sepmelody.pipeline import Pipeline
from sepmelody.pipeline.voice_splitting import read_part
from sepmelody.runtime.device import describe_device
from sepmelody.runtime.parallel import run_in_parallel
from sepmelody.separation.registry import DEFAULT_SEPARATOR, create_preset

log = logging.getLogger(__name__)
_STEPS_PER_SONG = 1000
_BAR_FORMAT = "{desc:.40} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
type SongResult = tuple[list[FileGroup], str | None]  # the staged files, and a status remark
type ProcessSong = Callable[[AudioStream, StagingDirectory, Pipeline], SongResult]


def process_songs(
    arguments: Namespace,
    process_song: ProcessSong,
    lyrics_path: Path | None = None,
    *,
    reuse_stems: bool = False,
    output_names: Collection[str] = (),
    split_vocals: bool = False,
) -> int:
    """Call ``process_song`` on every input, continuing after failures. Return the exit status.

    A song is skipped if its ``output_names`` are up to date. ``reuse_stems`` reads the stems in a
    song's output directory instead of separating it again. With ``split_vocals``, each ``--pitch``
    is a singer's part.
    """
    inputs = find_inputs(arguments.inputs, arguments.out)
    song_count = sum(file.is_required for file in inputs)
    annotations = [*filter(None, (arguments.segments, lyrics_path)), *(arguments.pitch or ())]
    if annotations and song_count > 1:
        subject = "--lyrics describes" if lyrics_path else "--segments and --pitch describe"
        raise errors.SettingsError(f"{subject} one song, but {song_count} were given.")
    pipeline = _build_pipeline(arguments, split_vocals)
    counts = {"done": 0, "failed": 0, "skipped": 0}
    input_directories = {file.path.resolve().parent for file in inputs}
    # Directories are claimed in input order, so name collisions resolve deterministically.
    jobs = (_SongJob(file, arguments.out, input_directories) for file in inputs)

    def select_pipeline(directory: Path, path: Path) -> Pipeline | None:
        if output_names and is_up_to_date(directory, path, pipeline.provenance, output_names):
            return None
        stems = find_stored_stems(directory, path) if reuse_stems else None
        if stems and _can_reuse_stems(stems, pipeline, arguments):
            log.info("%s: reusing the stems made by %s.", directory, stems.provenance.separator)
            return pipeline.reuse_stems(stems)
        return pipeline

    step_count = _STEPS_PER_SONG * len(inputs)
    with (
        tqdm(total=step_count, bar_format=_BAR_FORMAT, leave=False, disable=None) as bar,
        run_in_parallel(
            lambda job: job.run(process_song, select_pipeline, annotations, bar),
            jobs,
            pipeline.get_worker_count(song_count),
        ) as results,
    ):
        for job, get_status_line in results:
            try:
                status_line = get_status_line()
            except Exception as error:
                if isinstance(error, errors.NotMediaError) and not job.file.is_required:
                    counts["skipped"] += 1
                    continue
                bar.clear()
                log.error("error: %s", errors.describe_failure(job.file.path, error))
                counts["failed"] += 1
            else:
                bar.clear()
                print(status_line, flush=True)
                counts["done"] += 1
    log.info("%(done)d done, %(failed)d failed, %(skipped)d skipped as not audio.", counts)
    if not counts["done"] and not counts["failed"]:
        raise errors.AudioError(describe_empty_inputs(arguments.inputs))
    return int(counts["failed"] > 0)


def _can_reuse_stems(stems: StoredStems, pipeline: Pipeline, arguments: Namespace) -> bool:
    """Reuse current lossless stems, and another model's stems unless an option selects a model."""
    if stems.provenance == pipeline.provenance:
        return bool(stems.provenance.inputs_hash) and stems.vocals_path.suffix == ".wav"
    names = "separator", "preset", "weights", "quality", "segments", "pitch"
    return all(getattr(arguments, name) is None for name in names)


def describe_empty_inputs(paths: Sequence[Path]) -> str:
    """Explain why the directories ``paths`` yielded no song."""
    names = ", ".join(map(str, paths))
    if output := next((f for path in paths for f in path.rglob("*") if has_media_suffix(f)), None):
        return (
            f"{names}: contains only sepmelody's own outputs, such as {output}, which are skipped. "
            "Give the directory of the original songs, or name each file."
        )
    return f"No audio was found in {names}."


def _build_pipeline(arguments: Namespace, split_vocals: bool) -> Pipeline:
    model = DEFAULT_SEPARATOR if arguments.separator is None else arguments.separator
    if arguments.preset is not None:
        if model != DEFAULT_SEPARATOR:
            raise errors.SettingsError(f"--preset cannot be combined with --separator {model}.")
        model = create_preset(arguments.preset)
    options = {key: getattr(arguments, key) for key in ("device", "segments", "weights", "quality")}
    pitch_paths = arguments.pitch or []
    if split_vocals:
        pipeline = replace(Pipeline.of(model, **options), parts=list(map(read_part, pitch_paths)))
    elif len(pitch_paths) > 1:
        raise errors.SettingsError("Only `sepmelody separate` takes --pitch more than once.")
    else:
        pipeline = Pipeline.of(model, pitch=next(iter(pitch_paths), None), **options)
    pipeline.load_weights()
    log.info("Running on %s.", describe_device(pipeline.device))
    return pipeline


class _SongJob:
    """An open input with its claimed output directory. Errors in opening are raised by ``run``."""

    def __init__(self, file: InputFile, root: Path, input_directories: Collection[Path]) -> None:
        self.file, self._error, self._step = file, None, 0
        try:
            with ExitStack() as stack:
                self._stream = stack.enter_context(open_audio(file.path))
                claim = claim_directory(file.path, root, input_directories)
                self._directory = stack.enter_context(claim)
                self._resources = stack.pop_all()
        except errors.SepmelodyError as error:
            self._error = error

    def run(
        self,
        process: ProcessSong,
        select_pipeline: Callable[[Path, Path], Pipeline | None],
        annotations: list[Path],
        bar: tqdm[NoReturn],
    ) -> str:
        """Process the song, commit its files, and return a status line."""

        def set_progress(fraction: float) -> None:
            previous_step, self._step = self._step, int(_STEPS_PER_SONG * min(fraction, 1))
            bar.update(self._step - previous_step)

        path = self.file.path
        try:
            if self._error is not None:
                raise self._error
            bar.set_description_str(path.name)
            duration_s = self._stream.expected_duration_s or math.inf
            with self._resources:
                if (pipeline := select_pipeline(self._directory, path)) is None:
                    return f"{path} -> {self._directory} (up to date)"
                pipeline = replace(pipeline, progress=lambda s: set_progress(s / duration_s))
                input_paths = [*annotations, *pipeline.get_input_paths(self._stream)]
                with stage_outputs(self._directory, input_paths, path) as staging:
                    groups, remark = process(self._stream, staging, pipeline)
                    staging.commit(groups, self._stream.identity, pipeline.provenance)
        finally:
            set_progress(1)
        return f"{path} -> {self._directory}" + (f" ({remark})" if remark else "")
