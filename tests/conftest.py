"""Environment settings and fixtures for every test."""

import os

import pytest

# Tests run many parties side by side. These must be set before NumPy and gRPC load.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


@pytest.fixture(autouse=True)
def isolate_state_directory(tmp_path_factory, monkeypatch):
    """Point SUEL_HOME at a temporary directory, so that no test uses real keys or ledgers."""
    monkeypatch.setenv("SUEL_HOME", str(tmp_path_factory.getbasetemp() / "home"))
