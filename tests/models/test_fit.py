"""Serialization and plots of a fit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from reference_models import MONOTONIC, SMALL_SIZES, VARIANTS, create_variant

from sepmelody import models
from sepmelody.errors import FormatError, SettingsError
from sepmelody.io.files import load_tensors, save_tensors


@pytest.mark.parametrize("name", VARIANTS)
def test_saved_fit_round_trips_and_resumes_em(name, tmp_path):
    power, initial = create_variant(name, (2,))
    fit = models.run_em(power, initial, MONOTONIC)
    fit.save(tmp_path / "fit")
    loaded = models.Fit.load(tmp_path / "fit")
    assert loaded.parameters.structure == initial.structure
    torch.testing.assert_close(loaded[1:], fit[1:], atol=0, rtol=0)
    expected, actual = (
        models.run_em(power, result.parameters, MONOTONIC) for result in (fit, loaded)
    )
    torch.testing.assert_close(actual.parameters.tensors, expected.parameters.tensors)


def test_fit_saved_by_an_earlier_release_loads_completely():
    """Commit ab5db14 wrote this file from the same variant and settings."""
    loaded = models.Fit.load(Path(__file__).with_name("fit_v1.safetensors"))
    expected = models.run_em(*create_variant("all_components", **SMALL_SIZES), MONOTONIC)
    assert loaded.parameters.structure == expected.parameters.structure
    torch.testing.assert_close(loaded.parameters.tensors, expected.parameters.tensors)
    torch.testing.assert_close(loaded.parameters.guide, expected.parameters.guide)
    torch.testing.assert_close(loaded[1:], expected[1:])


def test_custom_component_must_be_passed_to_load(tmp_path):
    def penalize_filter_changes(before, after):
        return -1.0 * (before.filter != after.filter)

    power, initial = create_variant("gmm")
    initial = replace(initial, structure=models.Structure(transitions=penalize_filter_changes))
    models.run_em(power, initial, MONOTONIC).save(tmp_path / "fit")
    with pytest.raises(FormatError, match=r"fitted with penalize_filter_changes.*transitions="):
        models.Fit.load(tmp_path / "fit")
    with pytest.raises(SettingsError, match="no component named 'transition'"):
        models.Fit.load(tmp_path / "fit", transition=penalize_filter_changes)
    loaded = models.Fit.load(tmp_path / "fit", transitions=penalize_filter_changes)
    assert loaded.parameters.structure == initial.structure


def test_load_rejects_newer_corrupt_and_non_fit_files(result, tmp_path):
    path = tmp_path / "fit"
    result.fits[0].save(path)
    tensors, metadata = load_tensors(path, "fit", 1)
    incomplete = {name: x for name, x in tensors.items() if name != "parameters.gains"}
    for content_type, version, contents, message in [
        ("fit", 2, tensors, "version 2"),
        ("fit", 1, incomplete, "corrupt"),
        ("weights", 1, tensors, "contains weights"),
    ]:
        save_tensors(tmp_path / "invalid", content_type, version, contents, metadata)
        with pytest.raises(FormatError, match=message):
            models.Fit.load(tmp_path / "invalid")


def test_plot_shows_the_parameters_posterior_and_objective(result):
    fit = result.fits[0]
    panels = {ax.get_title(): ax for ax in fit.plot().axes}
    assert len(panels) == 6 and len(panels["Filters"].lines) == fit.parameters.filters.shape[-1]
    np.testing.assert_allclose(panels["Log-likelihood"].lines[0].get_ydata(), fit.log_likelihood[0])
    scatter = panels["Posterior"].collections[0]
    times_s, midi = scatter.get_offsets()[scatter.get_array() > 0.9].T
    f0_hz = result.melody.f0_hz[np.rint(times_s * 50).astype(int)]
    assert np.median(np.abs(69 + 12 * np.log2(f0_hz / 440) - midi)) < 0.2
    assert len(models.run_em(*create_variant("gmm"), MONOTONIC).plot().axes) == 6
    pyplot.close("all")
