"""Diagnostic plots of a fit."""

import numpy as np
import torch
from torch import Tensor
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from sepmelody.models.parameters import Parameters, Posterior
from sepmelody.types import Array

_DYNAMIC_RANGE_DB = 60
_PITCH_QUANTILES = (0.1, 0.9)  # of the posterior, at which the source spectra are plotted


def plot_fit(
    parameters: Parameters, posterior: Posterior, history: Tensor, clip: int | None
) -> Figure:
    def select_clip(values: Tensor) -> Tensor:
        return (values if clip is None else values[clip]).detach().cpu()

    def convert_to_db(spectra: Tensor) -> Array:
        level_db = 10 * parameters.structure.to_power(spectra.double()).log10()
        return (level_db - level_db.max()).clamp_min(-_DYNAMIC_RANGE_DB).numpy()

    hz, midi = (axis.cpu().numpy() for axis in parameters.axes[:2])
    frame_count = int(select_clip(posterior.valid).sum())
    times_s = np.arange(frame_count) / parameters.axes.frame_rate
    candidates = select_clip(parameters.candidates)[:, :frame_count]
    gamma = select_clip(posterior.pitch)[:-1, :frame_count]
    figure, axes = pyplot.subplots(3, 2, figsize=(13, 9), layout="constrained")
    filter_ax, source_ax, dictionary_ax, activation_ax, posterior_ax, objective_ax = axes.flat

    filter_ax.plot(hz, convert_to_db(select_clip(parameters.filters)))
    filter_ax.set(title="Filters", xlabel="Frequency (Hz)", ylabel="dB")

    cdf = torch.bincount(candidates.flatten(), gamma.flatten() + 1e-9, len(midi)).cumsum(0)
    for column in torch.searchsorted(cdf, cdf[-1] * cdf.new_tensor(_PITCH_QUANTILES)).tolist():
        source_db = convert_to_db(parameters.sources[:, column].detach().cpu())
        source_ax.plot(hz, source_db, linewidth=0.8, label=f"MIDI {midi[column]:.1f}")
    source_ax.set(title="Source spectra", xlabel="Frequency (Hz)", ylabel="dB")
    source_ax.legend(loc="upper right")

    dictionary = select_clip(parameters.dictionary)
    components, norms = np.arange(dictionary.shape[1]), dictionary.sum(0)
    dictionary_db = convert_to_db(dictionary / norms).T
    dictionary_ax.pcolormesh(hz, components, dictionary_db, cmap="magma", rasterized=True)
    dictionary_ax.set(title="Dictionary", xlabel="Frequency (Hz)", ylabel="Component")
    gains_db = convert_to_db(select_clip(parameters.activations)[:, :frame_count] * norms[:, None])
    activation_ax.pcolormesh(times_s, components, gains_db, cmap="magma", rasterized=True)
    activation_ax.set(title="Activations", xlabel="Time (s)", ylabel="Component")

    is_visible = gamma > 0.01
    points = times_s[is_visible.nonzero()[:, 1].numpy()], midi[candidates[is_visible].numpy()]
    posterior_ax.scatter(*points, 4, gamma[is_visible].numpy(), cmap="Blues", vmin=0, vmax=1)
    posterior_ax.set(title="Posterior", xlabel="Time (s)", ylabel="MIDI pitch")
    posterior_ax.sharex(activation_ax)

    objective_ax.plot(select_clip(history).numpy(), "o-")
    objective_ax.set(title="Log-likelihood", xlabel="Iteration")
    objective_ax.locator_params(axis="x", integer=True)
    return figure
