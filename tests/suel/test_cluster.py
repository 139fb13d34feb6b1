"""A table on a Dask cluster gives the same results as the same table in memory."""

import socket
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest

import suel
from suel import cluster
from suel.datasets import make_scores
from suel.evaluation import evaluate
from support import federation
from support.multiclass_data import make_triage_table

dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

LOOPBACK_OPTIONS = {
    "host": "127.0.0.1",
    "scheduler_port": 0,
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def local_cluster():
    """Yield a Dask cluster of two workers on the loopback interface."""
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, **LOOPBACK_OPTIONS
    ) as dask_cluster:
        yield dask_cluster


@pytest.fixture
def client(local_cluster):
    """Yield a client that makes `local_cluster` the default scheduler."""
    with distributed.Client(local_cluster) as connection:
        yield connection


@pytest.fixture(scope="module")
def sample():
    """Return 3,000 rows of simulated scores with their labels."""
    return make_scores(2, 3000, seed=1)


@pytest.fixture
def frame(sample):
    """Return a pandas frame of IDs and scores, with missing values and one extreme value."""
    frame = pd.DataFrame(sample.scores[:, ::2]).add_prefix("p")
    frame.loc[::7, "p1"] = np.nan
    frame.loc[2500, "p2"] = 1e30
    frame.insert(0, "id", [f"row{i}" for i in range(len(frame))])
    return frame


def assert_same_model(actual, expected):
    """Assert that two models have equal groups, weights and correlations."""
    assert actual.groups == expected.groups
    assert actual.weights == pytest.approx(expected.weights, abs=1e-8)
    np.testing.assert_allclose(actual.correlation, expected.correlation, atol=1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"method": "spectral"}, {"method": "mf", "transform": "rank"}]
)
def test_dask_frame_matches_pandas(client, frame, options):
    dask_frame = dd.from_pandas(frame, npartitions=3)
    model = suel.fit(dask_frame, **options)
    local_model = suel.fit(frame, **options)
    assert_same_model(model, local_model)
    np.testing.assert_allclose(model.score(dask_frame), local_model.score(frame), atol=1e-7)


def test_empty_partitions_and_numbered_columns_match_pandas(sample):
    frame = pd.DataFrame(sample.scores[:, :6])
    dask_frame = dd.from_pandas(frame, npartitions=10)
    dask_frame = dask_frame.map_partitions(lambda partition: partition[partition.index >= 700])
    model = suel.fit(dask_frame)
    assert_same_model(model, suel.fit(frame[700:]))
    np.testing.assert_array_equal(model.score(dask_frame), model.score(frame[700:]))


def test_parquet_directory_on_a_scheduler_matches_a_local_read(
    local_cluster, frame, sample, tmp_path
):
    frame = frame.assign(outcome=sample.labels, p3=frame["p3"].where(frame.index % 5 > 0, -999))
    for partition in range(12):
        frame[250 * partition : 250 * partition + 250].to_parquet(
            tmp_path / f"part.{partition}.parquet"
        )
    options = {"exclude": "p4", "lower": "p5", "missing": "-999", "label": "outcome"}
    local_table = suel.read(tmp_path, **options)
    with cluster.connected(local_cluster.scheduler_address):
        table = cluster.read(tmp_path, **options)
        assert table.ids().to_list() == local_table.ids().to_list()
        assert_same_model(suel.fit(table), suel.fit(local_table))
        actual = evaluate(table, table.labels, methods=["average"]).methods["average"]
    assert actual.roc_auc == evaluate(local_table, local_table.labels).methods["average"].roc_auc


def test_a_non_numeric_cell_on_a_worker_is_an_input_error(client, frame):
    frame["p3"] = frame["p3"].astype(str).where(frame.index != 2900, "failed")
    with pytest.raises(suel.InputError, match=r"p3.*failed"):
        suel.fit(dd.from_pandas(frame, npartitions=3))


def test_replacing_the_batches_makes_passes_local(frame):
    table = cluster.read(dd.from_pandas(frame, npartitions=2))
    assert replace(table, batches=lambda: iter([np.ones((5, 14))])).sum_blocks(len) == 5


def test_killing_a_worker_during_a_pass_does_not_change_the_model(client, frame, tmp_path):
    def stall_once(partition):
        """Return `partition`, but block the first worker that gets row 1500, and save its PID."""
        if partition.index[0] == 1500 and not (tmp_path / "pid").exists():
            (tmp_path / "pid.tmp").write_text(str(psutil.Process().pid))
            (tmp_path / "pid.tmp").rename(tmp_path / "pid")
            distributed.Event("stalled").set()
            threading.Event().wait(60)
        return partition

    def kill_stalled_worker():
        """Wait until a worker blocks, and kill its process."""
        if distributed.Event("stalled", client).wait(60):
            psutil.Process(int((tmp_path / "pid").read_text())).kill()

    dask_frame = dd.from_pandas(frame, npartitions=6)
    killer_thread = threading.Thread(target=kill_stalled_worker)
    killer_thread.start()
    model = suel.fit(dask_frame.map_partitions(stall_once, meta=dask_frame._meta))
    killer_thread.join()
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert_same_model(model, suel.fit(frame))


def test_unusable_schedulers_and_non_parquet_files_raise_specific_errors(tmp_path):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(suel.PeerError, match="No Dask"), cluster.connected(address, 0.3):
            pass
    with (
        distributed.LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as empty_cluster,
        pytest.raises(suel.PeerError, match="no workers"),
        cluster.connected(empty_cluster.scheduler_address, 1),
    ):
        pass
    (tmp_path / "scores.csv").write_text("a,b,c\n1,2,3\n")
    with pytest.raises(suel.InputError, match="Parquet"):
        cluster.read(tmp_path / "scores.csv")


def test_a_site_on_a_cluster_gives_the_same_row_study(client, sample):
    frames = {
        site: pd.DataFrame(sample.scores[start::4, ::3]).add_prefix("p")
        for start, site in enumerate(federation.FOUR_SITES)
    }
    tables = frames | {"east": cluster.read(dd.from_pandas(frames["east"], npartitions=2))}
    outcome = federation.run_exact_study(tables, split="rows")["east"]
    federation.assert_same_model(outcome.model, suel.fit(pd.concat(frames.values())))


def test_classes_with_labels_on_a_cluster_match_a_local_fit(client):
    table, true_labels = make_triage_table(2000)
    frame = pd.DataFrame(table.to_dict(as_series=False))
    labels = dict(zip(table["id"][:60], true_labels, strict=False))
    dask_frame = dd.from_pandas(frame, npartitions=5)
    actual, expected = suel.fit(dask_frame, labels=labels), suel.fit(table, labels=labels)
    np.testing.assert_allclose(
        actual.probability(dask_frame), expected.probability(table), atol=1e-6
    )
    assert actual.suggest(dask_frame, 9).tolist() == expected.suggest(table, 9).tolist()
