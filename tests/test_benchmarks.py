import re
import sysconfig
import venv
from pathlib import Path

from helpers import run_python

from benchmarks.cases import DEFAULT_SIZES, JOBS, PEERS, list_cases

ROOT = Path(__file__).parents[1]


def run_benchmark(*options):
    return run_python("-m", "benchmarks", *options, cwd=ROOT)


def test_table_reports_speedup_over_peer():
    process = run_benchmark("--jobs", "score", "help", "--sizes", "clip")
    rows = [line.strip("| ").split(" | ") for line in process.stdout.splitlines()[2:]]
    assert [row[:2] for row in rows] == [
        ["score", "python"],
        ["score", "command"],
        ["help", "command"],
    ]
    assert rows[0][6].startswith("mir_eval: ") and rows[0][7].endswith("times as fast")


def test_peer_runs_in_peer_python_environment(tmp_path):
    builder = venv.EnvBuilder(symlinks=True)
    builder.create(tmp_path)
    package = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}), "essentia")
    package.mkdir()
    (package / "standard.py").write_text("""
def EqloudLoader(filename):
    return lambda: filename
def PredominantPitchMelodia():
    return lambda audio: open(__file__ + ".log", "a").write(audio)
""")
    peer_python = builder.ensure_directories(tmp_path).env_exe
    options = ["--jobs=melody", "--sizes=clip", f"--peer-python={peer_python}"]
    process = run_benchmark(*options)
    assert re.search(r"melodia: \S+ s, .* times as fast", process.stdout)
    assert (package / "standard.py.log").read_text().endswith("0.wav")


def test_missing_peer_interpreter_is_reported_before_timing(tmp_path):
    process = run_benchmark(f"--peer-python={tmp_path / 'python'}")
    assert (process.returncode, process.stdout) == (1, "")
    assert "--peer-python" in process.stderr


def test_default_cases_cover_every_job_and_peer():
    cases = list(list_cases(JOBS, DEFAULT_SIZES))
    assert {case.job for case in cases} == set(JOBS)
    assert {case.peer_name for case in cases} == {None, *PEERS}


def test_benchmark_runs_without_unix_apis():
    script = """
import os, sys
del os.wait4
sys.modules["resource"] = None
from benchmarks.cases import Case
from benchmarks.runner import measure_case
print(measure_case(Case("help", "command", ""), None, None, "cpu"))
"""
    assert run_python("-c", script, cwd=ROOT).stdout.endswith("peak_gb=nan)\n")
