import matplotlib
import pytest
lazy from browser_helpers import launch_chromium

import sepmelody

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def song():
    return sepmelody.example(8, seed=1)


@pytest.fixture(scope="session")
def result(song):
    return sepmelody.separate(song.mixture, device="cpu")


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser
