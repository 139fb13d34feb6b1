"""The output of `--help` for every command."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from suel_tools.cli import app


@pytest.mark.parametrize("command", ["", *get_command(app).commands])
def test_flags_show_no_type(command):
    output = CliRunner().invoke(app, [*command.split(), "--help"]).output
    assert "Show this message" in output
    assert "<bool>" not in output
