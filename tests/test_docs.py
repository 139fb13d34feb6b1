"""The documentation's code runs, its links resolve, and its command reference is complete."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from suel_tools.cli import app

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[!.]*/README.md")])


def extract_python_blocks(page):
    """Return the `python` code blocks of `page`. Blocks fenced as `py` need a server: skip them."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def extract_anchors(page):
    """Return the URL fragment that GitHub generates for each heading of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*filter(extract_python_blocks, PAGES)], ids=lambda page: page.name
)
def test_the_python_on_each_page_runs(page, tmp_path):
    code = "\n".join(extract_python_blocks(page))
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in extract_anchors(target), anchor


def test_the_reference_has_every_command_and_option():
    reference = (ROOT / "docs/commands.md").read_text()
    for name, command in get_command(app).commands.items():
        assert f"suel {name}" in reference
        flags = [flag for option in command.params for flag in option.opts if flag.startswith("-")]
        for flag in flags:
            assert re.search(rf"{flag}\b", reference), flag
