import pytest
import torch

from sepmelody.models import repeated_music


def generate_looped_song():
    """Return the magnitudes of a bar repeated ten times, and of non-repeating vocals."""
    rng = torch.Generator().manual_seed(0)
    spectra, levels = (torch.rand(*s, generator=rng).double() for s in [(1, 120, 3), (1, 3, 12)])
    accompaniment = (0.05 + spectra**4 @ levels**2).repeat(1, 1, 10)
    return accompaniment, 3.0 * (torch.rand(accompaniment.shape, generator=rng) < 0.15)


def test_repetition_corrects_an_underestimated_vocal_mask():
    accompaniment, vocals = generate_looped_song()
    mixture, has_vocals = accompaniment + vocals, vocals > 0
    mask = vocals / mixture
    mask[..., 50] *= 0.6
    actual = repeated_music(mixture**2, mask, torch.ones(1, 120, dtype=torch.bool)).sqrt()
    errors = [
        (x - accompaniment)[..., 50][has_vocals[..., 50]].abs().mean()
        for x in (actual, (1 - mask) * mixture)
    ]
    assert errors[0] < 0.2 * errors[1]


def test_estimate_is_the_weighted_mean_over_repetitions():
    accompaniment = generate_looped_song()[0][..., :108]
    mask = torch.zeros_like(accompaniment)
    mask[:, 60:] = torch.rand(1, 60, 108, generator=torch.Generator().manual_seed(1))
    actual = repeated_music(accompaniment**2, mask, torch.ones(1, 108, dtype=torch.bool)).sqrt()
    complement = 1 - mask[0, :, 5::12]
    weights = (complement**2 + 1e-3) * torch.where(torch.arange(9) == 4, 1e-3, 1)
    expected = (weights * complement * accompaniment[0, :, 5::12]).sum(1) / weights.sum(1)
    torch.testing.assert_close(actual[0, :, 53], expected)


@pytest.mark.parametrize("frame_count", [1, 14, 70])
def test_padding_does_not_affect_the_estimate(frame_count):
    accompaniment, vocals = generate_looped_song()
    power = ((accompaniment + vocals) ** 2).repeat(2, 1, 1)
    mask = torch.rand(power.shape, generator=torch.Generator().manual_seed(1)).double()
    valid = torch.arange(120) < torch.tensor([[120], [frame_count]])
    expected = repeated_music(
        power[1:, :, :frame_count], mask[1:, :, :frame_count], valid[1:, :frame_count]
    )
    torch.testing.assert_close(repeated_music(power, mask, valid)[1:, :, :frame_count], expected)


def test_repetition_runs_on_the_meta_device():
    power = torch.empty(2, 513, 40, device="meta")
    assert repeated_music(power, power, power[:, 0] > 0).shape == power.shape
