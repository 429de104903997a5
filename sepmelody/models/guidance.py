"""Pseudo-observations of each source, which regularize EM toward the output of the prior."""

from typing import NamedTuple

import torch
from torch import Tensor

from sepmelody.models.bases import source_spectra

_MIN_ACCOMPANIMENT_MASK = 1e-4  # the divergence requires a positive target
_HARMONIC_ODDS = 100.0  # of vocal activity in the bin at the peak of a harmonic


class Guide(NamedTuple):
    """A time-frequency mask from which EM derives pseudo-observations of the sources."""

    share: Tensor  # the mask m (..., bins, frames)
    measured: bool  # True: m is a magnitude ratio mask. False: the probability of vocal activity

    def estimate_accompaniment(self, spectrum: Tensor, magnitudes: bool) -> tuple[Tensor, Tensor]:
        """Return the accompaniment in the mixture ``spectrum``, and the weight of each bin."""
        complement = (1 + _MIN_ACCOMPANIMENT_MASK) - self.share
        if not self.measured:
            return spectrum, complement
        squared = complement.square()
        return spectrum * (complement if magnitudes else squared), squared

    def estimate_vocals(self, spectrum: Tensor, magnitudes: bool) -> Tensor:
        return spectrum * (self.share if magnitudes else self.share.square())


def harmonic_combs(f0_hz: Tensor, frequencies: Tensor) -> Tensor:
    """Return (bins, pitches) combs that are 1 at the harmonics and near 0 between them."""
    spectra = source_spectra(f0_hz, frequencies, lambda h, _: torch.ones_like(h), breath=0)
    return spectra / spectra.amax(0)


def guide_from_pitch(combs: Tensor, candidates: Tensor, pitch_prior: Tensor) -> Guide:
    """Assign bins outside the :func:`harmonic_combs` of likely pitches to the accompaniment."""
    expected_comb = torch.nn.functional.embedding_bag(
        candidates.mT.flatten(0, -2),
        combs.T.contiguous(),
        per_sample_weights=pitch_prior[..., :-1, :].mT.flatten(0, -2).contiguous(),
        mode="sum",
    )
    odds = _HARMONIC_ODDS * expected_comb.unflatten(0, candidates.mT.shape[:-1])
    return Guide((odds / (1 + odds)).mT, measured=False)
