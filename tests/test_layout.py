"""The layout of the source tree. import-linter checks its layers."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from shutil import copytree

ROOT = Path(__file__).parent.parent

METHOD_SOURCE = """
import numpy as np

from suel.methods.interface import MethodResult


def estimate_weights(method_input):
    v = method_input.correlation.mean(1)
    return MethodResult(v**2, v, np.arange(len(v)))
"""
STUDY_SCRIPT = """
import suel
from suel_tools import LocalFederation
from suel_tools.cli import app

x = suel.datasets.make_scores(rows=600, seed=0).scores[:, :9]
with LocalFederation({"a": x[:, :3], "b": x[:, 3:6], "c": x[:, 6:]}) as federation:
    print(federation.fit(method="central").method, suel.fit(x, "central").method)
app(["fit", "--help"])
"""


def test_no_directory_has_more_than_fourteen_modules():
    packages = ("suel", "proto", "client", "server", "tools")
    module_counts = Counter(
        path.parent for package in packages for path in (ROOT / package).rglob("*.py")
    )
    assert 5 < max(module_counts.values()) <= 14


def test_a_new_method_is_one_file_and_one_line(tmp_path):
    package = copytree(ROOT / "suel", tmp_path / "suel")
    (package / "methods/central.py").write_text(METHOD_SOURCE)
    registration = 'METHODS = {\n    "central": MethodSpec("central"),'
    constants = package / "constants.py"
    constants.write_text(constants.read_text().replace("METHODS = {", registration))
    output = subprocess.check_output(
        [sys.executable, "-c", STUDY_SCRIPT],
        cwd=tmp_path,
        text=True,
        env=os.environ | {"COLUMNS": "200"},
    )
    assert output.startswith("central central") and "central|auto" in output
