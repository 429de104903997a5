"""The training entry point: from a user's recordings to a weights file."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from sepmelody.datasets.track import Track
from sepmelody.errors import OutputError, SettingsError
from sepmelody.io.files import reserve_temporary_path, translate_write_errors, write_atomically
from sepmelody.migrations.checkpoint import read_validation_names
from sepmelody.outputs.manifest import lock_directory, move_to_backup
from sepmelody.prior.cascade import RefinerCascade
from sepmelody.prior.fusion import LinearFusion
from sepmelody.prior.learned import LearnedPrior
from sepmelody.prior.network import PriorNetwork
from sepmelody.prior.weights import (
    Weights,
    get_architecture,
    resolve_weights_path,
    transfer_weights,
)
from sepmelody.runtime.device import resolve_device
from sepmelody.runtime.hashing import hash_file
from sepmelody.runtime.paths import expand_user_path
from sepmelody.separation.source_filter import SourceFilter
from sepmelody.settings import TrainSettings
from sepmelody.training import comparison
from sepmelody.training.data import TrainingData, select_validation_tracks
from sepmelody.training.distributed import DistributedContext, join_process_group
from sepmelody.training.loop import Checkpoint, run_stage, write_curves
from sepmelody.training.losses import Loss, prior_loss
from sepmelody.training.recordings import SourceType
from sepmelody.training.stages import Datasets, create_fusion_stage, create_prior_stage
from sepmelody.types import PathName

log = logging.getLogger(__name__)
_FIXED_WHEN_RESUMING = "batch frames learning_rate width depth cascade held_out seed".split()
# Fractions of the time limit. The remainder is for the final validation and for saving.
_TRAINING_FRACTION, _FUSION_FRACTION = 0.97, 0.09


class _Baseline(NamedTuple):
    contents: bytes  # of the starting weights file, which may change during the run
    scores: comparison.MixtureScores


def train(
    tracks: Sequence[Track],
    out: PathName,
    settings: TrainSettings = TrainSettings(),
    *,
    voices: Sequence[PathName] = (),
    instruments: Sequence[PathName] = (),
    instrumentals: Sequence[PathName] = (),
    start_from: PathName | None = None,
    network: nn.Module | None = None,
    loss: Loss = prior_loss,
    cache: PathName | None = None,
    device: str | torch.device = "auto",
) -> Path:
    """Train in the directory ``out``, resuming its checkpoints, and return the weights file.

    ``tracks`` have paired stems. ``voices``, ``instruments`` and ``instrumentals`` are files or
    directories of solo vocals, solo instruments and ensembles without vocals. ``start_from`` is a
    weights file to fine-tune, or ``"shipped"``. ``network`` and ``loss`` replace the defaults.
    Preprocessed recordings are stored in ``cache``, by default ``out/prepared``.

    If fine-tuning makes the validation scores worse, the returned file is a copy of the starting
    weights, unless ``settings.allow_worse`` is set.
    """
    start_time, limit_s = time.monotonic(), 60 * settings.minutes
    weights_path = expand_user_path(out) / "weights.safetensors"
    cache_directory = expand_user_path(cache or weights_path.with_name("prepared"))
    paths = {SourceType.VOCALS: voices, SourceType.INSTRUMENT: instruments}
    paths[SourceType.INSTRUMENTAL] = instrumentals
    data = TrainingData.from_paths(tracks, paths)
    with ExitStack() as stack:
        with join_process_group(resolve_device(device)) as (context, device):
            if context.rank == 0:
                stack.enter_context(_lock_run(weights_path.parent))
            weights, checkpoint, data = _initialize_run(
                weights_path, settings, data, start_from, network
            )
            settings = replace(settings, learning_rate=checkpoint.identity["learning_rate"])
            counts = len(data.train_tracks), len(data.files), len(data.validation_tracks)
            log.info("Training on %s: %d tracks, %d unpaired files, %d held out.", device, *counts)
            with context.run_main_process_first():
                datasets = data.load_datasets(cache_directory, settings, context.rank, device)
            score = partial(
                comparison.score_weights,
                network=network,
                loss=loss,
                datasets=datasets,
                settings=settings,
            )
            baseline = None
            if start_from is not None and context.rank == 0:
                scoring_start_time = time.monotonic()
                baseline = _score_starting_weights(_resolve_start_path(start_from), score)
                start_time -= time.monotonic() - scoring_start_time  # reserves the final scoring
            for module in (weights.trained_jointly, weights.fusion):
                module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            stage = create_prior_stage(weights, loss, datasets, settings)
            fraction = _TRAINING_FRACTION - (_FUSION_FRACTION if settings.fusion_steps else 0)
            deadline = start_time + fraction * limit_s
            checkpoint = run_stage(stage, settings, checkpoint, context, deadline)
        if context.rank == 0:
            deadline = start_time + _TRAINING_FRACTION * limit_s
            fusion = _train_fusion(weights, weights_path, datasets, settings, network, deadline)
            run = {
                "settings": {k: value for k, value in asdict(settings).items() if k != "minutes"},
                "steps": checkpoint.step,
                "scores": {"prior": checkpoint.scores, "fusion": fusion.scores},
            }
            record = {**checkpoint.record, "runs": [*weights.record["runs"], run]}
            with reserve_temporary_path(weights_path) as source_path:
                replace(weights, record=record).save(source_path)
                if baseline is not None:
                    changes = comparison.compare_scores(baseline.scores, score(source_path))
                    _write_changes(changes, weights_path.parent, checkpoint.step)
                    if not _accept_changes(changes, settings):
                        source_path.write_bytes(baseline.contents)
                _commit_weights(source_path, weights_path)
    return weights_path


def _lock_run(directory: Path) -> ExitStack:
    """Create ``directory``, and lock it until the returned context exits."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    lock = ExitStack()
    try:
        lock.enter_context(lock_directory(directory, timeout_s=0))
    except OutputError as error:
        if not isinstance(error.__cause__, TimeoutError):
            raise
        raise OutputError(
            f"{directory} is in use by another run. Wait for it, or use another output directory."
        ) from error
    return lock


def _resolve_start_path(start_from: PathName) -> Path:
    return resolve_weights_path(None if start_from == "shipped" else start_from)


def _score_starting_weights(
    path: Path, score: Callable[[Path], comparison.MixtureScores]
) -> _Baseline:
    baseline = _Baseline(path.read_bytes(), score(path))
    means = (f"{name} {x.mean():.3f}" for name, x in baseline.scores.items() if len(x))
    log.info("Starting weights: %s", ", ".join(means))
    return baseline


def _write_changes(changes: dict[str, comparison.Change], directory: Path, step: int) -> None:
    for name, change in changes.items():
        values = {f"{name}_{key}": value for key, value in change._asdict().items()}
        write_curves(directory, "comparison", step, values)


def _accept_changes(changes: dict[str, comparison.Change], settings: TrainSettings) -> bool:
    """Return whether to write the fine-tuned weights, and warn if they validate worse."""
    if not (worse_metrics := comparison.find_worse_metrics(changes)):
        return True
    action = (
        "Writing them, since allow_worse is set."
        if settings.allow_worse
        else "Writing the starting weights instead. To override this, rerun with --allow-worse."
    )
    log.warning("The fine-tuned weights are worse in %s. %s", " and ".join(worse_metrics), action)
    return settings.allow_worse


def _commit_weights(source_path: Path, path: Path) -> None:
    """Copy ``source_path`` to ``path``. Different weights at ``path`` are moved to ``kept/``."""
    with write_atomically(path) as partial_path:
        shutil.copyfile(source_path, partial_path)
        if path.exists() and hash_file(path) != hash_file(partial_path):
            log.info("Moved the previous weights to %s.", move_to_backup(path))


def _initialize_run(
    weights_path: Path,
    settings: TrainSettings,
    data: TrainingData,
    start_from: PathName | None,
    network: nn.Module | None,
) -> tuple[Weights, Checkpoint, TrainingData]:
    """Restore the weights and the split from the checkpoint, or else create them."""
    path, is_shipped = weights_path.with_name("prior.checkpoint"), start_from == "shipped"
    initial = None if start_from is None else _resolve_start_path(start_from)
    is_input = initial is not None and initial.resolve() == weights_path.resolve()
    if weights_path.exists() and (is_input or not path.exists()):
        raise OutputError(f"Training would overwrite {weights_path}. Use another output directory.")
    weights = _create_initial_weights(settings, initial, network)
    checkpoint = Checkpoint.from_file(path) if path.exists() else Checkpoint(path, {})
    if stored := checkpoint.identity:
        validation = read_validation_names(stored, [track.name for track in data.train_tracks])
    else:
        validation = select_validation_tracks(data.train_tracks, settings, weights.record)
    data = data.hold_out_tracks(validation)
    if settings.learning_rate is None:  # a resumed run keeps its rate
        default_rate = settings.get_learning_rate(is_fine_tuning=initial is not None)
        settings = replace(settings, learning_rate=stored.get("learning_rate", default_rate))
    identity = {name: getattr(settings, name) for name in _FIXED_WHEN_RESUMING} | {
        "data": data.hash_tracks(),
        "validation": validation,
        "start_from": "shipped" if is_shipped else initial and hash_file(initial),
        "network": get_architecture(weights.prior)["name"],
    }
    if changed := [key for key, value in identity.items() if stored.get(key, value) != value]:
        raise SettingsError(
            f"{path} is from a run that differs in {', '.join(changed)}. "
            "Use the same values to resume it, or use another output directory."
        )
    if checkpoint.step:
        log.info("Resuming %s at step %d.", path, checkpoint.step)
        if not any(key.startswith("cascade.") for key in checkpoint.network):
            weights = replace(weights, cascade=None)  # "shipped" had none when the run started
        transfer_weights(weights.trained_jointly, checkpoint.network)
    record = {
        key: sorted({*names, *weights.record.get(key, ()), *checkpoint.record.get(key, ())})
        for key, names in data.provenance.items()
    }
    return weights, replace(checkpoint, identity=identity, record=record), data


def _create_initial_weights(
    settings: TrainSettings, path: Path | None, network: nn.Module | None
) -> Weights:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        if path is None:
            prior = PriorNetwork(settings.width, settings.depth) if network is None else network
            weights = Weights(prior, LinearFusion(), {"runs": []})
        else:
            weights = Weights.read(path, network)
            if not isinstance(weights.fusion, LinearFusion):  # it is specific to the old prior
                weights = replace(weights, fusion=LinearFusion())
            if type(weights.prior) is PriorNetwork:
                prior = PriorNetwork(weights.prior.width, max(weights.prior.depth, settings.depth))
                transfer_weights(prior, weights.prior.state_dict())
                weights = replace(weights, prior=prior)
        if settings.cascade and weights.cascade is None:
            torch.default_generator.manual_seed(settings.seed)
            weights = replace(weights, cascade=RefinerCascade())
        return weights


def _train_fusion(
    weights: Weights,
    weights_path: Path,
    datasets: Datasets,
    settings: TrainSettings,
    network: nn.Module | None,
    deadline: float,
) -> Checkpoint:
    """Train the mask fusion. Its checkpoint is discarded if the prior has changed."""
    with reserve_temporary_path(weights_path) as temporary_path:
        weights.save(temporary_path)
        path = weights_path.with_name("fusion.checkpoint")
        identity = {"prior": hash_file(temporary_path), "fusion_clips": settings.fusion_clips}
        checkpoint = Checkpoint.from_file(path) if path.exists() else None
        if checkpoint is None or checkpoint.identity != identity:
            checkpoint = Checkpoint(path, identity)
        transfer_weights(weights.fusion, checkpoint.network)
        model = SourceFilter(pitch_prior=LearnedPrior(str(temporary_path), network=network))
        stage = create_fusion_stage(weights.fusion, model, datasets, settings)
        return run_stage(stage, settings, checkpoint, DistributedContext(), deadline)
