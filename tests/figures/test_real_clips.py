"""Scores on real recordings, which detect regressions that synthetic songs do not."""

import json

import pytest
from figures.real_clips import DATA_ROOT, JOBS, RECORDED_PATH, compute_scores


@pytest.mark.skipif(not DATA_ROOT, reason="SEPMELODY_DATA is not set")
@pytest.mark.parametrize("job", JOBS)
def test_scores_match_recorded_values(job):
    assert compute_scores(job) == {
        name: pytest.approx(value, abs=0.3 if "sdr" in name else 0.01)
        for name, value in json.loads(RECORDED_PATH.read_text())[job].items()
    }
