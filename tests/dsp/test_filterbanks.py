import numpy as np
import pytest
import torch

from sepmelody.dsp.filterbanks import (
    build_chroma_filterbank,
    build_mel_filterbank,
    build_triangular_filterbank,
)


def test_unit_triangles_interpolate_linearly():
    positions, values = torch.linspace(0, 4, 23), torch.tensor([3.0, -1, 4, 1, 5])
    actual = values @ build_triangular_filterbank(positions, torch.arange(5))
    np.testing.assert_allclose(actual, np.interp(positions, range(5), values), atol=1e-5)


def test_half_widths_broadcast_per_band():
    half_widths = torch.tensor([[1.0], [4.0]])
    actual = build_triangular_filterbank(torch.arange(4.0), torch.ones(2), half_widths)
    assert actual.tolist() == [[0, 1, 0, 0], [0.75, 1, 0.75, 0.5]]


def test_mel_filterbank_follows_the_htk_definition():
    frequencies_hz = torch.linspace(0, 8000, 513, dtype=torch.float64)
    edges_hz = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 28) / 2595) - 1)
    expected = [
        np.interp(frequencies_hz, edges_hz[band : band + 3], [0, 1, 0]) for band in range(26)
    ]
    np.testing.assert_allclose(build_mel_filterbank(frequencies_hz, 26), expected, atol=1e-5)


@pytest.mark.parametrize(("class_count", "expected"), [(12, [0, 0, 9, 11]), (36, [0, 35, 27, 34])])
def test_chroma_filterbank_assigns_each_bin_to_the_nearest_class(class_count, expected):
    weights = build_chroma_filterbank(torch.tensor([60, 47.6, 69, 71.3]), class_count)
    assert torch.equal(weights.T, torch.eye(class_count)[expected])


def test_gaussian_chroma_weights_wrap_around_the_octave():
    weights = build_chroma_filterbank(torch.tensor([59.5]), deviation=0.5)[:, 0]
    np.testing.assert_allclose(weights[[10, 11, 0, 1]], np.exp([-4.5, -0.5, -0.5, -4.5]), rtol=1e-5)
