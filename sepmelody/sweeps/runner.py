"""Running jobs track by track, and saving each result as soon as it is computed."""

import logging
import random
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch

from sepmelody.datasets.search import Query
from sepmelody.datasets.track import Track
from sepmelody.errors import OutputError, SepmelodyError
from sepmelody.evaluation.dataset import DatasetItem
from sepmelody.evaluation.scoring import has_stems, save_references, save_stems
from sepmelody.evaluation.store import Record, get_stems_directory
from sepmelody.io.annotations import write_melody
from sepmelody.pipeline import Pipeline
from sepmelody.runtime.parallel import choose_worker_count, run_in_parallel
from sepmelody.separation.interface import get_needs
from sepmelody.sweeps.job import Job
from sepmelody.sweeps.prior_cache import enable_prior_cache
from sepmelody.sweeps.tasks import LoadedTrack, SearchTask, SeparationTask
from sepmelody.types import Audio

log = logging.getLogger(__name__)


def run_jobs(jobs: Sequence[Job]) -> None:
    """Compute each job's missing results, and set its ``failure_count``.

    Jobs on the same dataset iterate over it together, so that each track is decoded once.
    """
    groups: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        job.write_manifest()
        log.info("%s. Running %d of them on %s.", job, len(job.shard), job.device)
        runs_alone = job.run.method_key == "matcher" or job.config["timing"]
        key = job if runs_alone else (job.run.dataset.id, job.device, _is_thread_safe(job))
        groups[key].append(job)
    for group in groups.values():
        is_search = group[0].run.method_key == "matcher"
        statuses = _run_search(*group) if is_search else _run_separation(group)
        for job in group:
            job.failure_count = statuses[job, "failed"]
            done_count = statuses[job, "done"]
            counts = done_count, job.failure_count, len(job.shard) - done_count - job.failure_count
            log.info("%s: %d done, %d failed, %d reused.", job.run.id, *counts)


def _run_search(job: Job) -> Counter[tuple[Job, str]]:
    task = SearchTask(job.method, job.config["matcher"], job.run, job.device)
    queries = (item for item in job.shard if isinstance(item, Query) and not _is_done(job, item))
    return Counter(_store_result(job, query, partial(task.run_query, query)) for query in queries)


def _run_separation(jobs: Sequence[Job]) -> Counter[tuple[Job, str]]:
    # One task per job, because a GPU batches only the chunks of the same separator object.
    tasks = {job: _create_task(job, use_prior_cache=len(jobs) > 1) for job in jobs}
    track_names = {job: {track.name for track in job.shard} for job in jobs}

    def is_pending(job: Job, track: Track) -> bool:
        return track.name in track_names[job] and not _is_done(job, track)

    tracks = [t for t in jobs[0].run.dataset.tracks if any(is_pending(job, t) for job in jobs)]
    is_parallel = _is_thread_safe(jobs[0]) and not jobs[0].config["timing"]
    worker_count = choose_worker_count(jobs[0].device, len(tracks)) if is_parallel else 1

    def run_track(track: Track) -> list[tuple[Job, str]]:
        load = cache(lambda: LoadedTrack(track.name, track.load(), is_exclusive=worker_count == 1))
        return [
            _store_result(job, track, partial(_separate_track, job, tasks[job], track, load))
            for job in jobs
            if is_pending(job, track)  # checked again, because concurrent sweeps may share results
        ]

    with run_in_parallel(run_track, tracks, worker_count) as results:
        return Counter(status for _, get_statuses in results for status in get_statuses())


def _create_task(job: Job, *, use_prior_cache: bool) -> SeparationTask:
    is_cacheable = use_prior_cache and "_target_" not in job.plugin_keys
    separator = enable_prior_cache(job.method) if is_cacheable else job.method
    pipeline = Pipeline.of(separator, job.device)
    if job.task_options.get("melody_only"):
        pipeline = pipeline.optimize_for_melody()
    return SeparationTask(pipeline, **job.task_options)


def _separate_track(
    job: Job, task: SeparationTask, track: Track, load_track: Callable[[], LoadedTrack]
) -> Record:
    loaded = load_track()
    _seed_generators(job)  # again, because loading may consume random numbers in the first job only
    result, estimate = task.run_track(loaded)
    if job.config["keep_stems"]:
        directory = get_stems_directory(job.run.get_result_path(track))
        mixture = loaded.song.mixture
        if estimate.melody is not None:
            write_melody(directory / "melody.csv", estimate.melody)
        if estimate.vocals is not None:
            residual = Audio(mixture.samples - estimate.vocals.samples, mixture.sample_rate)
            accompaniment = estimate.accompaniment or residual
            save_stems(directory, estimate.vocals, accompaniment, estimate.stems)
        save_references(job.run.prepare_references_directory(track), loaded.song)
    return result | {"timed": job.config["timing"]}


def _store_result(job: Job, track: DatasetItem, compute: Callable[[], Record]) -> tuple[Job, str]:
    """Store the result of ``compute`` or its exception, and return the job with the status."""
    try:
        _seed_generators(job)
        result = compute()
    except OutputError:
        raise  # every other track would fail too
    except Exception as error:  # a plug-in may raise anything
        cause = f"{type(error).__name__}: " * (not isinstance(error, SepmelodyError)) + str(error)
        log.error("%s failed: %s", track.name, cause)
        result = {"status": "failed", "error": cause, "traceback": traceback.format_exc()}
    job.run.write_result(track, result | {"device": str(job.device)})
    return job, result["status"]


def _is_done(job: Job, track: DatasetItem) -> bool:
    result = job.run.read_result(track)
    if result.get("status") != "done" or (job.config.get("timing") and not result.get("timed")):
        return False
    needs_stems = job.config.get("keep_stems") and result.get("has_stems")
    return not needs_stems or has_stems(get_stems_directory(job.run.get_result_path(track)))


def _is_thread_safe(job: Job) -> bool:
    """Plug-ins are not, unless the separator itself is one and declares ``thread_safe``."""
    is_plugin = "_target_" in job.plugin_keys
    return get_needs(job.method).thread_safe if is_plugin else not job.plugin_keys


def _seed_generators(job: Job) -> None:
    """Seed the global generators per track, so that results do not depend on track order."""
    if job.plugin_keys:  # this package uses only local generators
        random.seed(job.run.seed)
        np.random.seed(job.run.seed)  # noqa: NPY002
        torch.manual_seed(job.run.seed)
