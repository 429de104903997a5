"""``SourceFilter.to_module``: agreement with ``separate``, and gradients by finite differences."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.func import functional_call

import sepmelody
from sepmelody import Audio, SourceFilter
from sepmelody.dsp.clips import Clips
from sepmelody.dsp.resample import resample_tensor
from sepmelody.errors import AudioError, SettingsError
from sepmelody.prior.cascade import RefinerCascade
from sepmelody.prior.learned import LearnedFusion, LearnedPrior
from sepmelody.prior.weights import Weights
from sepmelody.separation.presets import PRESETS


def create_model(preset, **changes):
    if preset == "published":  # its exact E step is slow
        changes |= {"iterations": 1, "filters": 1}
    model = SourceFilter.preset(preset, **changes)
    if isinstance(model.pitch_prior, LearnedPrior):
        return replace(model, pitch_prior=replace(model.pitch_prior, bfloat16=False))
    return model


def create_mixtures(song, sample_rate=16_000):
    """Return two stereo clips of 0.4 s, with noise up to the Nyquist frequency."""
    clips = [song.mixture.samples[:, start : start + 6_400] for start in (44_000, 50_000)]
    mixtures = torch.stack([resample_tensor(clip, 16_000, sample_rate) for clip in clips])
    return mixtures + 2e-3 * sample_noise(mixtures)


def sample_noise(values, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(values.shape, generator=generator, dtype=values.dtype)


def check_directional_derivative(function, point, tolerance=1e-3, step=1e-9):
    """Compare autograd with a central difference. The small step crosses no discontinuity."""
    leaf, direction = point.detach().clone().requires_grad_(), sample_noise(point, seed=1)
    output = function(leaf)
    projection = sample_noise(output, seed=2)
    (gradient,) = torch.autograd.grad(output, leaf, projection)
    with torch.no_grad():
        difference = function(point + step * direction) - function(point - step * direction)
    expected = float((difference * projection).sum()) / (2 * step)
    assert abs(expected) > 1e-4
    assert float((gradient * direction).sum()) == pytest.approx(expected, rel=tolerance)


@pytest.fixture(scope="module")
def cascade_model(tmp_path_factory):
    """The default model, with a random cascade in place of any shipped one."""
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    torch.manual_seed(0)
    cascade = RefinerCascade()
    for stage in (*cascade.low_band, cascade.high_band):
        nn.init.normal_(stage.output.weight, std=0.1)
    replace(Weights.read(), cascade=cascade).save(path)
    return create_model("default").with_weights(path)


@pytest.mark.parametrize("preset", PRESETS)
def test_module_matches_separate(song, preset):
    model, mixtures = create_model(preset), create_mixtures(song, 44_100)
    module = model.to_module(44_100).train()
    for mixture, vocals in zip(mixtures, module(mixtures.clone().requires_grad_()), strict=True):
        expected = sepmelody.separate(Audio(mixture, 44_100), model=model, device="cpu").vocals
        assert (vocals - expected.samples).norm() < 1e-3 * expected.samples.norm()


@pytest.mark.parametrize("preset", PRESETS)
def test_input_gradient_matches_finite_difference(song, preset):
    module = create_model(preset, quality="fast").to_module().to(torch.float64)
    check_directional_derivative(module, create_mixtures(song)[:1].double())


def test_input_gradient_passes_through_high_band_and_cascade(song, cascade_model):
    module = cascade_model.to_module(48_000).double()
    check_directional_derivative(module, create_mixtures(song, 48_000)[:1].double())


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("wiener", "prior.mask_out.weight"),  # in these two presets, EM is the only path
        ("pitch_prior", "prior.pitch_out.weight"),
        ("default", "prior.rough_in.weight"),
        ("default", "fusion.votes"),
    ],
)
def test_parameter_gradient_matches_finite_difference(song, preset, name):
    module = create_model(preset, quality="fast").to_module().double()
    mixture, name = create_mixtures(song)[:1].double(), f"networks.{name}"

    def separate_with_parameter(values):
        return functional_call(module, {name: values}, mixture)

    check_directional_derivative(separate_with_parameter, module.get_parameter(name).detach())


@pytest.mark.parametrize(("from_rate", "to_rate"), [(44_100, 16_000), (16_000, 44_100)])
def test_resampling_gradient_approximates_transposed_matrix(from_rate, to_rate):
    matrix = resample_tensor(torch.eye(501), from_rate, to_rate)
    samples, gradient = torch.zeros(2, 501, requires_grad=True), sample_noise(matrix[:2])
    resample_tensor(samples, from_rate, to_rate).backward(gradient)
    assert (samples.grad - gradient @ matrix.T).norm() < 0.01 * samples.grad.norm()


def test_clips_power_gradient_matches_finite_difference(song):
    def compute_power(audio):
        return Clips.of(audio, SourceFilter(), torch.tensor([6_400, 3_000])).power

    check_directional_derivative(compute_power, create_mixtures(song).double())


@pytest.mark.parametrize("preset", ["default", "classic"])
def test_gradients_are_finite_for_mono_and_digital_silence(song, cascade_model, preset):
    module = (cascade_model if preset == "default" else create_model(preset)).to_module(32_000)
    mono = create_mixtures(song, 32_000)[0, :1]
    mixtures = torch.stack([mono, 0 * mono]).requires_grad_()
    module(nn.functional.pad(mixtures, (0, 38_000))).square().sum().backward()
    assert mixtures.grad.isfinite().all() and mixtures.grad[0].any()
    for name, parameter in module.named_parameters():
        assert parameter.grad.isfinite().all(), name


@pytest.mark.parametrize("preset", ["default", "classic"])
def test_module_moves_to_meta_device(preset):
    model = create_model(preset, quality="fast", iterations=1, dictionary_iterations=1)
    vocals = model.to_module().to("meta")(torch.empty(2, 2, 3_200, device="meta"))
    assert (vocals.device.type, vocals.shape) == ("meta", (2, 2, 3_200))


def test_training_changes_only_the_module_and_its_saved_weights(song, tmp_path):
    model, mixture = create_model("wiener"), create_mixtures(song)[:1]
    original = model.to_module()
    module = deepcopy(original).train()
    optimizer = torch.optim.Adam(module.parameters(), 1e-4)
    (initial := module(mixture)).square().sum().backward()
    optimizer.step()
    trained = module(mixture)
    assert trained.norm() < 0.99 * initial.norm()
    torch.testing.assert_close(original(mixture), initial)
    module.save_weights(tmp_path / "weights.safetensors")
    saved = model.with_weights(tmp_path / "weights.safetensors")(Audio(mixture[0], 16_000)).vocals
    assert (saved.samples - trained).norm() < 0.2 * (initial - trained).norm()


def test_custom_module_component_is_trainable_at_every_step(song):
    class Slope(nn.Module):
        def __init__(self):
            super().__init__()
            self.exponent = nn.Parameter(torch.tensor(-1.0))

        def forward(self, harmonics, f0_hz):
            return harmonics**self.exponent

    module, gradients = create_model("classic", glottal_source=Slope()).to_module(), []
    (exponent,) = module.parameters()
    for _ in range(2):
        gradients += torch.autograd.grad(module(create_mixtures(song)).square().sum(), exponent)
        exponent.data -= 0.5
    assert torch.stack(gradients).isfinite().all() and 0 != gradients[0] != gradients[1]


def test_invalid_arguments_raise(cascade_model, tmp_path):
    module = create_model("classic").to_module()
    for mixture in (torch.zeros(2, 99), torch.zeros(1, 99, 2), torch.zeros(1, 2, 99).short()):
        with pytest.raises(AudioError, match=r"\(batch, channels, samples\)"):
            module(mixture)
    with pytest.raises(SettingsError, match="sample_rate is 0"):
        SourceFilter().to_module(0)
    with pytest.raises(SettingsError, match="one weights file, not 2"):
        replace(cascade_model, fusion=LearnedFusion()).to_module().save_weights(tmp_path / "w")
