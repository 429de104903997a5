"""Regression scores on real clips. Run this file to update recorded.json."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import sepmelody

RECORDED_PATH = Path(__file__).with_name("recorded.json")
DATA_ROOT = os.environ.get("SEPMELODY_DATA")
_FLOAT32 = "separator.pitch_prior.bfloat16=false"  # makes near ties independent of the CPU
_KARAOKE = "tracks=[annar_3_02,bug_2_03,fdps_4_01]"
_RECORDS = "tracks=['Angels*','Enda*','Raft*']"
_MELODY = ["melody_raw_pitch_accuracy", "melody_overall_accuracy"]

# Each job's dataset, data subdirectory, other overrides and metrics.
JOBS = {
    "records": (
        "folder",
        "records",
        [_FLOAT32, _RECORDS],
        ["vocals_sdr_plain", "vocals_sdr_above_8khz"],
    ),
    "stereo": ("folder", "studio", [_FLOAT32, "tracks=['Actions*']"], ["vocals_sdr_plain"]),
    "wiener": ("folder", "records", ["separator=wiener", _FLOAT32, _RECORDS], ["vocals_sdr_plain"]),
    "karaoke": ("mir1k", "mir1k", [_FLOAT32, _KARAOKE], ["vocals_sdr_plain", *_MELODY]),
    "classic": ("mir1k", "mir1k", ["separator=classic", _KARAOKE], ["vocals_sdr_plain", *_MELODY]),
    "no singer": (
        "instrumentals",
        "instrumentals",
        [_FLOAT32, "tracks=['*1']"],
        ["instrumental_voice_energy", "instrumental_voiced_frames"],
    ),
    "melody": ("adc2004", "adc2004", ["separator=melody", _FLOAT32, "tracks=['*3']"], _MELODY),
    "notes": (
        "charts",
        "songs",
        ["separator=notes", _FLOAT32, "tracks=['*Shines*']"],
        ["notes_f_class150ms"],
    ),
    "search": ("qbsh", "mir-qbsh", ["tracks=['*/person0000[13]/*']"], ["search_mrr"]),
}


def compute_scores(job):
    """Return the mean of each metric of `job` over its clips."""
    dataset, subdirectory, overrides, metrics = JOBS[job]
    with TemporaryDirectory() as results:
        rows = sepmelody.benchmark(
            f"dataset={dataset}",
            f"dataset.root='{Path(DATA_ROOT, subdirectory)}'",
            f"results='{results}'",
            "device=cpu",
            *overrides,
            config_name="search" if job == "search" else "config",
        )
    assert len(rows) and (rows["status"] == "done").all(), rows["error"].tolist()
    return {name: round(float(rows[name].mean()), 3) for name in metrics}


if __name__ == "__main__":
    scores = {job: compute_scores(job) for job in JOBS}
    RECORDED_PATH.write_text(json.dumps(scores, indent=2) + "\n")
