"""Fine-tune the prior's mask through EM, and compare it with fine-tuning on the mask directly.

    python experiments/train_through_em.py DATA [STEPS]

Both runs train on the same excerpts of DATA/train/songs. The script reports the SDR of the
network's mask and of the Wiener filter on DATA/records, at 16 kHz.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from sepmelody import SourceFilter
from sepmelody.datasets.directory import load_stem_directories
from sepmelody.dsp.clips import Clips
from sepmelody.dsp.high_band import HIGH_BAND_COUNT
from sepmelody.dsp.resample import resample
from sepmelody.models import wiener_mask
from sepmelody.prior import features
from sepmelody.prior.interface import Guess
from sepmelody.prior.learned import LearnedPrior
from sepmelody.prior.weights import Weights

MODEL = SourceFilter(spatial=False)
EXCERPT_SAMPLES = 4 * features.SAMPLE_RATE
MAX_SAMPLES = 15 * EXCERPT_SAMPLES


def load_songs(root):
    """Return the mixture and the vocals of each track, stacked as (2, channels, samples)."""
    songs = (track.load() for track in load_stem_directories(root))
    pairs = ((resample(x, features.SAMPLE_RATE) for x in (s.mixture, s.vocals)) for s in songs)
    return [torch.stack([x.samples[:, :MAX_SAMPLES] for x in pair]) for pair in pairs]


def compute_vocal_sdr(network, song, mask_from):
    """Return the differentiable SDR of the vocals, with the "prior" or the "wiener" mask."""
    mixture, reference = song
    clips = Clips.of(mixture[None], MODEL)
    high_band = torch.zeros(1, clips.frames, HIGH_BAND_COUNT, 3)
    is_stereo = features.is_stereo(clips.audio)
    inputs = features.compute_features(clips.audio, high_band, clips.valid, is_stereo)
    mask = features.bands_to_bins(network(inputs).mask.sigmoid()).mT
    if mask_from == "wiener":
        prior_output = Guess(LearnedPrior(mask=False)(clips).pitch, mask)
        prior = MODEL.state_prior(prior_output, clips.valid)
        mask = wiener_mask(*MODEL.fit(clips, prior_output, clips.valid, prior)[0][:2])
    error = reference - MODEL.voice(clips, mask)[0]
    floor = 1e-3 * mixture.square().sum()  # the reference of an excerpt may be silent
    return 10 * ((reference.square().sum() + floor) / (error.square().sum() + floor)).log10()


def fine_tune_network(songs, step_count, mask_from):
    """Train the mask stage of the shipped network to maximize the SDR of the `mask_from` mask."""
    network = Weights.read().prior.eval().requires_grad_(False)
    parameters = [
        p.requires_grad_() for name, p in network.named_parameters() if name.startswith("mask")
    ]
    optimizer, rng = torch.optim.Adam(parameters, 1e-4), np.random.default_rng(0)
    for _ in range(step_count):
        song = songs[rng.integers(len(songs))]
        start = rng.integers(max(song.shape[-1] - EXCERPT_SAMPLES, 1))
        optimizer.zero_grad()
        loss = -compute_vocal_sdr(network, song[..., start : start + EXCERPT_SAMPLES], mask_from)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
        optimizer.step()
    return network


def main(data_directory, step_count="200"):
    train_songs = load_songs(Path(data_directory, "train/songs"))
    test_songs = load_songs(Path(data_directory, "records"))
    runs = {
        "shipped": (0, "prior"),
        "mask only": (int(step_count), "prior"),
        "through EM": (int(step_count), "wiener"),
    }
    for name, arguments in runs.items():
        network = fine_tune_network(train_songs, *arguments)
        with torch.no_grad():
            prior_sdr, wiener_sdr = (
                np.mean([compute_vocal_sdr(network, song, mask_from) for song in test_songs])
                for mask_from in ("prior", "wiener")
            )
        print(f"{name:12} network {prior_sdr:.2f} dB, wiener {wiener_sdr:.2f} dB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
