"""Loading a transcription from an output directory with the user's edits, and engraving it."""

from pathlib import Path
from typing import Any

from sepmelody.errors import FormatError
from sepmelody.io.stream import AudioIdentity
from sepmelody.migrations.transcription import REQUIRED_FILES, convert_transcription
from sepmelody.outputs.manifest import Manifest
from sepmelody.runtime.paths import expand_user_path
from sepmelody.settings import PAPERS_MM
from sepmelody.transcription.corrections.analysis_json import AnalysisFile
from sepmelody.transcription.corrections.tables import EDITABLE_FILES
from sepmelody.transcription.result import Transcription
from sepmelody.types import PathName


def load_transcription(folder: PathName) -> Transcription:
    """Load the output directory ``folder``, with any edits to its notes, chords and words."""
    return _read_directory(expand_user_path(folder))[0]


def engrave(
    folder: PathName,
    *,
    bends: bool | None = None,
    paper: str | None = None,
    backing: bool = False,
    speed: float = 1.0,
    guide: bool = False,
    **score: Any,
) -> Transcription:
    """Regenerate the score in the output directory ``folder`` from its notes, chords and words.

    ``score`` is as for ``transcribe``. Omitted score settings, ``bends`` and ``paper`` keep their
    previous values. A backing track is rendered from the stems in the directory.
    """
    directory = expand_user_path(folder)
    loaded, had_bends = _read_directory(directory)
    papers = [name for name in PAPERS_MM if any(directory.glob(f"score-{name}.*"))]
    papers += [paper] if paper and paper not in papers else []
    result = loaded.corrected(**score)
    bends = had_bends if bends is None else bends
    result.save(directory, bends=bends, paper=papers, backing=backing, speed=speed, guide=guide)
    return result


def _read_directory(directory: Path) -> tuple[Transcription, bool]:
    """Return the edited transcription, and whether its MIDI file has pitch bends."""
    entries = Manifest.read(directory).files
    if (directory / "analysis.json").exists():
        analysis, settings, bends = AnalysisFile.read(directory / "analysis.json")
    elif all((directory / name).exists() for name in REQUIRED_FILES):
        analysis, settings, bends = convert_transcription(directory)
    else:
        cause = "has no analysis.json" if directory.is_dir() else "is not a directory"
        raise FormatError(f"{directory}: {cause}. Use a song directory written by `transcribe`.")
    inputs: dict[Path, dict[str, Any]] = {directory.absolute() / "melody.csv": {}}
    for name, (read_file, fields) in EDITABLE_FILES.items():
        if (path := directory / name).exists() and (analysis.words or "words" not in fields):
            inputs[path.absolute()] = {field: getattr(analysis, field) for field in fields}
            analysis = read_file(path, analysis)
    entry = entries.get("analysis.json") or entries.get("notes.csv")
    identity = AudioIdentity(entry.song_hash if entry else None)
    return Transcription(analysis, settings, identity=identity, input_files=inputs), bends
