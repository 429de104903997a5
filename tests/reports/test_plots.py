"""The legibility of a report's figure, and the plot of a separation's errors."""

import museval
import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from helpers import write_wav
from matplotlib import font_manager
from matplotlib.figure import Figure

from sepmelody import Audio, Melody, SepmelodyError
from sepmelody.display import plots
from sepmelody.reports.comparison import compare
from sepmelody.reports.plots import draw, encode_figure
from sepmelody.reports.separation_errors import plot_separation

SAMPLE_RATE = 8000
JAPANESE_TITLE = "日本語"


@pytest.mark.parametrize(
    ("values", "datasets", "min_label_count"),
    [
        ([0, 0.1, 0.5, 3, 20, 500], "d", 6),
        ([0, 0.1, 0.5, 3, 20, 500], "de", 4),
        ([-100, 1000.25, 1000.5, 1001], "d", 2),
        (range(1000, 1040), "d", 5),
    ],
)
def test_tick_labels_do_not_overlap(make_rows, values, datasets, min_label_count):
    scores = {f"a guide_weight={value}": [1] for value in values}
    figure = draw(compare(pd.concat(make_rows(scores, dataset=name) for name in datasets)))
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
    assert len(boxes) >= min_label_count
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert figure.axes[0].bbox.x0 + 20 > boxes[0].x0  # the data fills the axis


def test_every_method_has_a_distinct_line(make_rows):
    scores = {"a rank=1": [0], "a rank=2": [0]} | {f"m{index}": [index] for index in range(15)}
    lines = draw(compare(make_rows(scores))).axes[0].lines
    assert len({(line.get_color(), str(line._unscaled_dash_pattern)) for line in lines}) == 16


@pytest.fixture
def system_fonts(monkeypatch):
    """The list of installed font files, initially empty."""
    paths, manager = [], font_manager.fontManager
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    monkeypatch.setattr(manager, "ttflist", list(manager.ttflist))
    plots._find_font_family.cache_clear()
    yield paths
    plots._find_font_family.cache_clear()


def write_font(path, characters):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((800, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


def render_spectrogram(title):
    melody = Melody.from_f0([0], [0])
    return plots.SpectrogramPlot(np.ones((3, 2)), np.arange(3) * 500, 1, melody, []).render_png(
        title
    )


@pytest.mark.filterwarnings("error:Glyph")
def test_japanese_title_uses_installed_font(make_rows, system_fonts, tmp_path):
    (tmp_path / "corrupt.ttf").write_bytes(b"not a font")
    system_fonts += [str(tmp_path / "corrupt.ttf"), write_font(tmp_path / "t.ttf", JAPANESE_TITLE)]
    rows = make_rows({JAPANESE_TITLE: [1], "b": [2]}, dataset=JAPANESE_TITLE)
    draw(compare(rows)).savefig(tmp_path / "figure.png")
    assert render_spectrogram(JAPANESE_TITLE) != render_spectrogram("")


def test_missing_font_leaves_svg_text_to_viewer_and_warns(make_rows, system_fonts, caplog):
    figure = draw(compare(make_rows({"a": [1]}, dataset=JAPANESE_TITLE)))
    assert f">{JAPANESE_TITLE}</text>" in encode_figure(figure, "svg").decode()
    assert not caplog.text
    encode_figure(figure, "png")
    assert f"No installed font has the characters {JAPANESE_TITLE}" in caplog.text
    assert render_spectrogram(JAPANESE_TITLE) == render_spectrogram("")


@pytest.fixture
def axes():
    return Figure().subplots(3)


def generate_tone(frequency_hz, start_s, end_s, sample_rate=SAMPLE_RATE):
    times = np.arange(4 * sample_rate) / sample_rate
    return 0.3 * np.sin(2 * np.pi * frequency_hz * times) * ((start_s <= times) & (times < end_s))


def test_sdr_over_time_matches_museval(axes):
    reference, noise = np.random.default_rng(0).normal(0, 0.1, (2, 2, 4 * SAMPLE_RATE))
    reference[:, :SAMPLE_RATE] = 0
    estimate = reference + noise * np.linspace(0.1, 1, 4 * SAMPLE_RATE)
    plot_separation(Audio(reference, SAMPLE_RATE), Audio(estimate, SAMPLE_RATE), axes=axes)
    expected = museval.evaluate([reference.T], [estimate.T], win=SAMPLE_RATE, hop=SAMPLE_RATE)[0][0]
    assert np.isnan(expected[0])
    np.testing.assert_allclose(axes[0].patches[0].get_data().values, expected, atol=1e-3)


def test_spectrograms_locate_missed_and_leaked_tones(axes, tmp_path):
    reference = Audio(generate_tone(250, 0, 4) + generate_tone(500, 0, 1), SAMPLE_RATE)
    estimate = generate_tone(250, 0, 4, 16000) + 0.1 * generate_tone(2000, 3, 4, 16000)
    write_wav(tmp_path / "estimate.wav", [estimate, estimate], 16000)
    plot_separation(reference, tmp_path / "estimate.wav", axes=axes)
    for ax, expected in zip(axes[1:], [(0, 500, 0), (3, 2000, -20)], strict=True):
        levels_db, corners = ax.collections[0].get_array(), ax.collections[0].get_coordinates()
        row, column = np.unravel_index(levels_db.argmax(), levels_db.shape)
        time_s, frequency_hz = corners[row : row + 2, column : column + 2].mean((0, 1))
        assert (int(time_s), frequency_hz, levels_db.max()) == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimate": Audio(np.ones(10), SAMPLE_RATE)}, "must match within"),
        ({"estimate": np.ones(10)}, "estimate is a ndarray"),
        ({"estimate": Audio(np.full(SAMPLE_RATE, np.nan), SAMPLE_RATE)}, "NaN"),
        ({"reference": Audio(np.zeros(SAMPLE_RATE), SAMPLE_RATE)}, "reference is silent"),
        ({"window_s": 0}, "window_s is 0"),
        ({"axes": []}, "Pass 3"),
    ],
)
def test_invalid_plot_argument_raises(options, message):
    audio = Audio(np.ones(SAMPLE_RATE), SAMPLE_RATE)
    with pytest.raises(SepmelodyError, match=message):
        plot_separation(**{"reference": audio, "estimate": audio} | options)
