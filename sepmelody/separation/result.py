"""The in-memory result of separating a song."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
lazy from matplotlib.axes import Axes

from sepmelody.display.plots import SpectrogramPlot, embed_image
from sepmelody.errors import SettingsError
from sepmelody.io.stream import AudioIdentity, AudioStream, Tags
from sepmelody.models import Fit, Parameters
from sepmelody.outputs.manifest import FileGroup, Provenance
from sepmelody.outputs.staging import StagingDirectory, stage_outputs
from sepmelody.outputs.writers import SeparationWriter
from sepmelody.types import Audio, Melody, PathName, Segment


@dataclass(frozen=True, eq=False)
class Separation:
    """A song's stems, melody and vocal segments. A notebook renders it as a plot with players."""

    vocals: Audio
    accompaniment: Audio
    melody: Melody
    segments: Sequence[Segment] = field(repr=False)
    posterior: Tensor = field(repr=False)  # (pitches, frames); 1 - column sum is P(unvoiced)
    pitches_hz: Tensor = field(repr=False)
    fits: Sequence[Fit] = field(repr=False)  # one per chunk
    spectrogram: SpectrogramPlot = field(repr=False)
    tags: Tags = field(default=Tags(), repr=False)  # copied to the stem files
    identity: AudioIdentity = field(default=AudioIdentity(), repr=False)
    provenance: Provenance | None = field(default=None, repr=False)

    @property
    def parameters(self) -> Parameters:
        """The first chunk's fitted parameters, as a batch of one. ``fits`` has every chunk."""
        return self._require_fits()[0].parameters

    @property
    def log_likelihood(self) -> Tensor:
        """The sum over all chunks, before EM and after each iteration."""
        return torch.cat([fit.log_likelihood for fit in self._require_fits()]).sum(0).cpu()

    def _require_fits(self) -> Sequence[Fit]:
        if not self.fits:
            raise SettingsError("The result has no fits, because its separator does not run EM.")
        return self.fits

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the spectrogram, the melody and the vocal segments."""
        return self.spectrogram.plot(ax)

    def save(self, folder: PathName, *, format: str = "wav", player: bool = False) -> None:
        """Write the output files of ``sepmelody separate`` directly into the directory ``folder``.

        A conflicting file is moved to ``kept/``, unless it is an unmodified output of the same
        song, separator and settings.
        """
        with stage_outputs(folder) as staging:
            groups = self.write_files(staging, format=format, player=player)
            staging.commit(groups, self.identity, self.provenance)

    def write_files(
        self, staging: StagingDirectory, *, format: str = "wav", player: bool = False
    ) -> list[FileGroup]:
        """Write the files of :meth:`save` to ``staging``, without committing them."""
        stream = AudioStream.from_audio(self.vocals)
        with SeparationWriter(staging, stream, self.tags, format, player) as writer:
            # Iterating a stream validates the samples.
            for blocks in zip(stream, AudioStream.from_audio(self.accompaniment), strict=True):
                writer.write(*blocks)
            return writer.finish(self.melody, self.segments)

    def _repr_html_(self) -> str:
        stems = {"Vocals": self.vocals, "Accompaniment": self.accompaniment}
        players = (f"<p>{name}<br>{audio._repr_html_()}</p>" for name, audio in stems.items())
        return embed_image(self.spectrogram.render_png()) + "".join(players)
