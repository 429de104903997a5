"""Export of tables and figures."""

import csv
import shutil
import subprocess

import pandas as pd
import pytest
from matplotlib.text import Text

from sepmelody.errors import OutputError, SettingsError
from sepmelody.reports.comparison import compare
from sepmelody.reports.plots import COLUMN_WIDTH_INCHES, draw
from sepmelody.reports.report import EXPORT_SUFFIXES, report


def test_labels_are_escaped_in_every_format(make_rows, markup_label, tmp_path):
    paths = [tmp_path / f"report.{suffix}" for suffix in ("csv", "md", "tex", "svg")]
    report(make_rows({markup_label: [1, 2]}), exports=paths)
    csv_text, markdown, latex, _ = (path.read_text("utf-8") for path in paths)
    assert next(csv.DictReader(csv_text.splitlines()))["setting"] == "'" + markup_label
    assert r"=\<script\>document.title='ran'\<b\> \& 100% \| a_b" in markdown
    assert r"\& 100\% \textbar{} a\_b" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_latex_compiles_without_packages_and_fits_page(sweep_rows, markup_label, tmp_path, layout):
    report(sweep_rows, exports=[tmp_path / "a.tex", tmp_path / "figure.pdf"])
    report(sweep_rows, measures=["*"], exports=[tmp_path / "b.tex"])
    report(sweep_rows.query("dataset == 'mir1k'"), exports=[tmp_path / "c.tex"])
    rename = {"rank=4": markup_label, "rank=24": "[1] é", "rank=64": "*", "studio": "{%"}
    report(sweep_rows, measures=["cost*"], rename=rename, exports=[tmp_path / "d.tex"])
    report(sweep_rows.query("seed == 0"), intervals=True, exports=[tmp_path / "e.tex"])
    assert (tmp_path / "a.tex").read_text().count(r"\begin{table") == 1
    body = "".join(rf"\input{{{name}}}" for name in "abcde")
    preamble = rf"\documentclass[{layout}]{{article}}\usepackage[margin=1in]{{geometry}}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace", timeout=120)
    assert run.returncode == 0, run.stdout
    assert r"Overfull \hbox" not in run.stdout, run.stdout
    assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()


def test_figure_plots_summary_against_swept_parameter(sweep_rows):
    comparison = compare(sweep_rows)
    figure = draw(comparison)
    curve, _, differences, _ = figure.axes
    expected = comparison.summary.query("dataset == 'mir1k' and measure == 'vocals_sdr_v4'")
    assert figure.get_figwidth() == COLUMN_WIDTH_INCHES
    assert (curve.get_xlabel(), curve.get_ylabel()) == ("rank", "SDR (dB)")
    assert curve.lines[0].get_xydata().T.tolist() == [[4, 24, 64], expected["value"].tolist()]
    points = [line.get_xdata()[0] for line in differences.lines if line.get_marker() == "o"]
    assert points == expected["difference"].tolist()[1:]
    with pytest.raises(SettingsError, match="swept ones are: rank"):
        draw(comparison, "iterations")


def test_figure_plots_swept_dataset_parameter(make_rows):
    rows = pd.concat(
        make_rows({"a": [db, db], "b": [0, 0]}, dataset=f"mir1k ratio_db={db}") for db in (5, -5, 0)
    )
    assert draw(compare(rows)).axes[0].lines[0].get_xydata().tolist() == [[-5, -5], [0, 0], [5, 5]]


def test_long_labels_do_not_overlap_or_overflow(make_rows):
    names = [f"source_filter pitch_prior=my_{letter}_prior filter_basis=hann" for letter in "abcd"]
    figure = draw(compare(make_rows({name: [1, 2] for name in [*names, "rpca"]})))
    figure.draw_without_rendering()
    texts = [text for text in figure.findobj(Text) if "prior" in text.get_text()]
    boxes = [text.get_window_extent() for text in texts if text.get_visible()]
    assert len(boxes) >= 7
    assert all(box.count_overlaps(boxes) == 1 and box.x0 >= 0 for box in boxes)


@pytest.mark.parametrize("suffix", EXPORT_SUFFIXES)
def test_export_replaces_only_unmodified_export(make_rows, tmp_path, suffix):
    path = tmp_path / "paper" / f"a{suffix}"
    report(make_rows({"a": [1]}), exports=[path])
    original = path.read_bytes()
    path = path.parent.rename(tmp_path / "moved") / path.name
    report(make_rows({"a": [2]}), exports=[path])
    assert path.read_bytes() != original
    path.write_bytes(edited := path.read_bytes() + b"%")
    with pytest.raises(OutputError, match="has been edited"):
        report(make_rows({"a": [3]}), exports=[tmp_path / "other.md", path])
    assert path.read_bytes() == edited and not (tmp_path / "other.md").exists()


def test_export_does_not_replace_user_file(make_rows, tmp_path):
    (tmp_path / "paper.tex").write_text("user content")
    (tmp_path / "link.tex").symlink_to("paper.tex")
    for name in ("paper.tex", "link.tex"):
        with pytest.raises(OutputError, match="not known as an earlier export"):
            report(make_rows({"a": [1]}), exports=[tmp_path / name])
    assert (tmp_path / "link.tex").read_text() == "user content"


def test_sweep_without_results_is_exported(make_rows, tmp_path):
    paths = [tmp_path / f"a.{suffix}" for suffix in ("tex", "md", "csv", "html")]
    assert "No track of d" in report(make_rows({"a": [None]}), intervals=True, exports=paths)
    assert all(path.stat().st_size for path in paths)
