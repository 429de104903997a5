import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def markup_label():
    return "=<script>document.title='ran'<b> & 100% | a_b $x^{ \\end ~#β"


@pytest.fixture
def make_rows():
    """Builds rows from {setting: scores}, where None is a missing track."""

    def build_rows(scores, column="vocals_sdr_mir_eval", durations=None, **columns):
        return pd.DataFrame(
            {"dataset": "d", "setting": setting, "track": f"t{i}"}
            | {"duration_s": durations[i] if durations else 1}
            | ({"status": "missing"} if value is None else {"status": "done", column: value})
            | columns
            for setting, values in scores.items()
            for i, value in enumerate(values)
        )

    return build_rows


@pytest.fixture
def sweep_rows():
    """Three ranks, swept out of order, with two seeds, on two datasets of 12 tracks."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "dataset": dataset,
            "setting": f"wiener rank={rank} seed={seed}",
            "variant": f"wiener rank={rank}",
            "seed": seed,
            "track": f"t{track}",
            "status": "done",
            "duration_s": 5,
            "heard_in_training": (dataset, track) == ("studio", 0),
            "vocals_sdr_v4": level + track / 3 + gain + rng.normal(0, 0.2),
            "vocals_sir_v4": level + 8 + track / 2 + rng.normal(0, 0.2),
            "vocals_sar_v4": level + 3 + track / 3 - gain + rng.normal(0, 0.2),
            "vocals_si_sdr": level + rng.normal(),
            "cost_wall_s": rank / 10,
        }
        for dataset, level in (("mir1k", 8), ("studio", -3))
        for rank, gain in ((64, 1), (4, 0), (24, 2))[:: int(np.sign(level))]
        for seed in (0, 1)
        for track in range(12)
    )
