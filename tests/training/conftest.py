import pytest
from helpers import write_track

import sepmelody


@pytest.fixture(scope="session")
def stems(tmp_path_factory):
    """A directory of three synthetic tracks, the first of which has no pitch labels."""
    directory = tmp_path_factory.mktemp("stems")
    for seed in range(3):
        song = sepmelody.example(6, seed=seed)
        # A file's hash seeds its preprocessing, and a float WAV would contain a timestamp.
        write_track(directory / f"Singer {seed} - Song", song, labels=seed > 0, subtype="PCM_24")
    return directory
