"""The files in version_1 were written by release 0.1.0, trained on generated songs."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sepmelody
from sepmelody.dsp.clips import Clips
from sepmelody.errors import FormatError
from sepmelody.io.files import load_tensors, save_tensors
from sepmelody.prior import features
from sepmelody.prior.learned import LearnedPrior
from sepmelody.prior.network import PriorNetwork
from sepmelody.prior.weights import SHIPPED, WEIGHTS_VERSION, Weights, transfer_weights

VERSION_1 = Path(__file__).with_name("version_1")


def test_shipped_weights_are_small_and_name_their_architecture():
    assert SHIPPED.stat().st_size < 15e6
    architecture = load_tensors(SHIPPED, "weights", WEIGHTS_VERSION)[1]["architecture"]
    assert architecture["name"] == "four_unets" and architecture["pitches"] == features.PITCHES


def test_version_1_weights_reproduce_their_predictions():
    prior = LearnedPrior(str(VERSION_1 / "weights.safetensors"), bfloat16=False)
    model = sepmelody.SourceFilter(pitch_prior=prior)
    song = sepmelody.example(4).mixture
    guess = prior(Clips.of(song.samples[None], model))
    mask, unvoiced = guess.mask[0, 20:500:100, 150], guess.pitch[0, -1, ::50]
    assert mask.tolist() == pytest.approx([0.10377, 0.30576, 0.50550, 0.42424, 0.44334], abs=1e-4)
    assert unvoiced.tolist() == pytest.approx(
        [0.27811, 0.28930, 0.45518, 0.05325, 0.25857], abs=1e-4
    )
    vocals, unrefined = (
        sepmelody.separate(song, model=variant).vocals.samples
        for variant in (model, replace(model, refine=False))
    )
    assert vocals.any() and torch.equal(vocals, unrefined)


def test_transfer_to_deeper_network_preserves_predictions():
    torch.manual_seed(0)
    shallow, deep = PriorNetwork(8, 1).eval(), PriorNetwork(8, 4).eval()
    for weight in (w for w in shallow.parameters() if not w.any()):
        torch.nn.init.normal_(weight, std=0.1)
    transfer_weights(deep, shallow.state_dict())
    shapes = [(320, 6), (320, 2), (32, 4)]
    inputs = features.Features(*(torch.randn(1, 20, *shape) for shape in shapes))
    for expected, actual in zip(shallow(inputs), deep(inputs), strict=True):
        torch.testing.assert_close(actual, expected)


def test_foreign_and_newer_weights_are_rejected(tmp_path):
    torch.save({}, tmp_path / "pickle.pt")
    save_tensors(tmp_path / "future", "weights", 99, {}, {})
    save_tensors(tmp_path / "other", "checkpoint", 1, {}, {})
    save_tensors(tmp_path / "empty", "weights", 1, {}, {"width": 8, "record": {}})
    for name, cause in {
        "pickle.pt": "cannot be opened",
        "future": "Upgrade",
        "other": "contains checkpoint",
        "empty": "do not match",
    }.items():
        with pytest.raises(FormatError, match=f"{name}.*{cause}"):
            Weights.read(tmp_path / name)
