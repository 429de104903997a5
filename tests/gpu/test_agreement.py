"""Compares CUDA with the CPU. Skipped without a GPU, except under `make gpu`, which fails."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import run_python, write_wav

import sepmelody
from sepmelody.datasets.synthetic import generate_tracks
from sepmelody.dsp.clips import Clips
from sepmelody.metrics.separation import compute_sdr
from sepmelody.models import nmf, run_em
from sepmelody.models.pruning import prune
from sepmelody.separation.presets import PRESETS
from sepmelody.separation.source_filter import SourceFilter
from sepmelody.settings import TrainSettings
from sepmelody.training.train import train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def compare_devices(mixture, model):
    """Return the SDR of the GPU's vocals against the CPU's, and the voicing agreement."""
    cpu, gpu = (sepmelody.separate(mixture, model=model, device=d) for d in ("cpu", "cuda"))
    voicing = np.mean(cpu.melody.voiced == gpu.melody.voiced)
    return compute_sdr(cpu.vocals.numpy(), gpu.vocals.numpy()), voicing


@pytest.mark.parametrize("preset", PRESETS)
def test_stems_and_melody_match_in_float32(song, preset, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    model = SourceFilter.preset(preset)
    if hasattr(model.pitch_prior, "bfloat16"):
        model = replace(model, pitch_prior=replace(model.pitch_prior, bfloat16=False))
    sdr, voicing = compare_devices(song.mixture, model)
    assert sdr > 30 and voicing > 0.99


def test_stems_and_melody_match_in_default_precision():
    """This is TF32 on a GPU, and bfloat16 on some CPUs. 20 of the 2,000 frames may differ."""
    sdr, voicing = compare_devices(sepmelody.example(40, seed=1).mixture, SourceFilter())
    assert sdr > 30 and voicing > 0.99


@pytest.mark.parametrize("separator", ["source_filter", "rpca"])
def test_cold_start_on_directory_succeeds(song, tmp_path, separator):
    """In a new process, many threads trigger the lazy loading of CUDA's linear algebra."""
    for index in range(24):
        write_wav(tmp_path / "in" / f"{index}.wav", song.mixture.numpy()[:, 999 * index :])
    options = ["--device=cuda", f"--separator={separator}", "-o", tmp_path / "out"]
    process = run_python("-m", "sepmelody", "separate", tmp_path / "in", *options)
    assert process.returncode == 0 and "24 done" in process.stderr and "TF32" in process.stderr, (
        process.stderr
    )


def test_separate_many_fits_memory_limit():
    songs = [sepmelody.example(20, seed=seed).mixture for seed in range(2)] * 8
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    expected = sepmelody.separate(songs[0], device="cuda")
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(
        min(2 * torch.cuda.max_memory_reserved() / total, 1.0)
    )
    try:
        results = sepmelody.separate_many(songs, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert compute_sdr(expected.vocals.numpy(), results[-2].vocals.numpy()) > 30


def test_batch_of_different_lengths_matches_cpu():
    songs = [sepmelody.example(4 + seed / 3, seed=seed).mixture for seed in range(20)]
    for song, batched in zip(songs, sepmelody.separate_many(songs, device="cuda"), strict=True):
        expected = sepmelody.separate(song, device="cpu")
        assert compute_sdr(expected.vocals.numpy(), batched.vocals.numpy()) > 30


def test_nmf_matches_cpu():
    power = torch.rand(129, 500, generator=torch.Generator().manual_seed(0))
    cpu, gpu = (nmf(power.to(device), 8).variance.cpu() for device in ("cpu", "cuda"))
    torch.testing.assert_close(gpu, cpu, rtol=1e-2, atol=1e-3)


def test_em_has_no_host_synchronization(song):
    model = SourceFilter()
    clips = Clips.of(song.mixture.samples[None].cuda(), model)
    guess = model.guess(clips)
    start = model.start(clips, guess, clips.valid, prune(guess.pitch, model.candidates))
    torch.cuda.set_sync_debug_mode("error")
    try:
        fit = run_em(clips.power, start, model, clips.valid)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fit.log_likelihood.isfinite().all()


def test_notes_match_cpu(song):
    cpu, gpu = (sepmelody.transcribe(song.mixture, device=d).notes for d in ("cpu", "cuda"))
    assert [note.midi for note in gpu] == [note.midi for note in cpu]


def test_weights_trained_on_gpu_run_on_cpu(tmp_path, song):
    settings = TrainSettings(steps=4, fusion_steps=2, fusion_clips=2, workers=0, bfloat16=True)
    weights = train(generate_tracks(3), tmp_path, settings, start_from="shipped", device="cuda")
    result = sepmelody.separate(
        song.mixture, model=SourceFilter().with_weights(weights), device="cpu"
    )
    assert compute_sdr(song.vocals.numpy(), result.vocals.numpy()) > 5
