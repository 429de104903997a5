"""``python melodia.py ROOT``: print the seconds that essentia's Melodia takes on ``ROOT/songs``.

essentia has no Python 3.15 build, so this script runs in the ``--peer-python`` interpreter. It
must not import sepmelody or use Python 3.15 syntax.
"""

import sys
import time
from pathlib import Path

from essentia.standard import EqloudLoader, PredominantPitchMelodia

if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1], "songs").glob("*.wav"))
    start = time.perf_counter()
    for path in paths:
        PredominantPitchMelodia()(EqloudLoader(filename=str(path))())
    print(time.perf_counter() - start)
