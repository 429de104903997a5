import numpy as np
import pytest

from sepmelody.dsp.sequences import cross_correlate


@pytest.mark.parametrize("max_lag", [0, 7, 40])
def test_cross_correlate_equals_the_direct_sum(max_lag):
    signal, reference = np.random.default_rng(0).standard_normal((2, 25))
    expected = np.correlate(np.pad(signal, max_lag), reference, "valid")
    np.testing.assert_allclose(cross_correlate(signal, reference, max_lag), expected, atol=1e-12)
