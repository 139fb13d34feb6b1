"""Predictor names are shown as literal text, never as markup or terminal controls."""

import numpy as np
import pytest
from rich.text import Text

import suel
from suel_tools.terminal import console

NAMES = ["[bold]a[/bold]", "<b>b</b>", "c\x1b[2J", ":smile:", "e"]


def fit_model(names):
    """Return a model fitted to simulated scores of predictors with these `names`."""
    rng = np.random.default_rng(0)
    signal = rng.integers(2, size=(300, 1)) * np.linspace(1, 2, len(names))
    return suel.fit(suel.Table.from_array(names, signal + rng.normal(size=signal.shape)))


@pytest.fixture(scope="module")
def model():
    """Return a model whose predictor names hold markup and control characters."""
    return fit_model(NAMES)


def test_terminal_shows_names_as_text(model, capsys):
    console.show_model(model)
    for output in (capsys.readouterr().out, repr(model)):
        assert all(name.replace("\x1b", r"\x1b") in output for name in NAMES)
        assert "\x1b" not in output


def test_notebook_shows_names_as_text(model):
    assert "&lt;b&gt;b&lt;/b&gt;" in model._repr_html_()


def test_long_ranking_is_truncated():
    assert "and 10 more" in repr(fit_model([f"p{j}" for j in range(40)]))


def test_console_does_not_wrap_lines_or_emit_control_characters(capsys):
    console.err.print("word " * 100 + "\x1b]0;title\x07")
    console.err.print(Text("\x1b[2J"))
    output = capsys.readouterr().err
    assert output.count("\n") == 2
    assert not {"\x1b", "\x07"} & set(output)
