"""A consortium of real `suel` processes on loopback, for benchmarks and tests."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import reduce
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import polars as pl

from suel.files import write_text
from suel_client.storage.state_directory import StateDirectory
from suel_proto.crypto.identity import Identity, PartyCertificate
from suel_proto.crypto.trust_store import TrustStore

SUEL = [sys.executable, "-m", "suel_tools"]


def make_score_table(rows, columns, seed=0, groups=4):
    """Return a table of `id` and predictors p0, p1, … in latent groups, and its labels."""
    rng = np.random.default_rng(seed)
    labels = rng.random(rows) < 0.3
    latent = labels[:, None] * rng.uniform(1, 2.5, groups) + rng.standard_normal((rows, groups))
    table = {"id": pl.Series(rng.permutation(rows)).cast(pl.String).str.pad_start(9, "0")}
    table["id"] = "sample-" + table["id"]
    for index in range(columns):
        table[f"p{index}"] = latent[:, index % groups] * rng.uniform(
            0.6, 1.4
        ) + rng.standard_normal(rows)
    return pl.DataFrame(table), labels


def make_irregular_table(rows, columns, seed):
    """Return continuous scores beside votes, missing values, a rule and extreme magnitudes."""
    table, _ = make_score_table(rows, columns, seed)
    rng = np.random.default_rng(seed)
    with_missing = [
        pl.when(pl.Series(rng.random(rows) > 0.3)).then(pl.col(name)) for name in ("p1", "p4", "p8")
    ]
    return table.with_columns(with_missing).with_columns(
        pl.col("p0") * 1e-9,
        pl.col("p2") * 1e6 + 1e9,
        pl.col("p3", "p4").sign(),
        pl.when(pl.col("p5") > 1).then(1.0).alias("p5"),
        (5 * pl.col("p6")).exp().alias("wild"),
    )


def split_by_columns(table, sites):
    """Return each site's part of the columns of `table`, with its rows shuffled."""
    parts = np.array_split(table.columns[1:], len(sites))
    return {
        site: table.select("id", *names.tolist()).sample(fraction=1, shuffle=True, seed=seed)
        for seed, (site, names) in enumerate(zip(sites, parts, strict=True))
    }


def split_by_rows(table, sites):
    """Return every n-th row of `table` for each of the n `sites`."""
    return {site: table.gather_every(len(sites), offset) for offset, site in enumerate(sites)}


def join_site_tables(tables, how):
    """Join the sites' `tables` on `id`, with the polars join type `how`."""
    return reduce(lambda a, b: a.join(b, on="id", how=how, coalesce=True), tables.values())


def make_hospital_tables(sites, rows, shares, seed=0, each=3, sicker=0.0):
    """Return the sites' tables of a column split with partial rows, the full table and its labels.

    Each site has `each` columns, and a random fraction `shares` of the rows (one number, or one
    per site). A positive row is more likely to be at each site, by the factor 1 + `sicker`.
    """
    table, labels = make_score_table(rows, each * len(sites), seed)
    probabilities = np.outer(np.broadcast_to(shares, len(sites)), 1 + sicker * labels)
    presence_masks = np.random.default_rng([seed, 1]).random(probabilities.shape) < probabilities
    site_tables = split_by_columns(table, sites)
    for site, present_mask in zip(sites, presence_masks, strict=True):
        present_ids = table["id"].filter(present_mask)
        site_tables[site] = site_tables[site].filter(pl.col("id").is_in(present_ids.implode()))
    return site_tables, table, labels


def assert_processes_succeed(*processes):
    """Wait for `processes`, assert that each exits with 0, and return their results."""
    results = [wait_for_process(process) for process in processes]
    assert [result.returncode for result in results] == [0] * len(results), results
    return results


def find_free_port():
    """Return a loopback port that is not in use."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def poll_until(condition, seconds=60):
    """Return the first true result of `condition`. Raise TimeoutError after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for {condition}")
        time.sleep(0.02)
    return result


class Consortium:
    """A context manager for state directories and a roster in `directory`.

    The coordinator is named hub. Every process that is still running is killed on exit.
    """

    def __init__(self, directory, sites):
        self.directory = Path(directory)
        self.port = find_free_port()
        self.identities = {name: Identity.generate_self_signed(name) for name in ["hub", *sites]}
        for name, identity in self.identities.items():
            self.get_home(name).save_identity(identity)
        self.roster = self.write_roster("consortium.toml")
        self.processes = []
        self.coordinator = None
        self.admin = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.communicate()

    def get_home(self, name):
        """Return the state directory of the party `name`."""
        return StateDirectory(self.directory / "homes" / name)

    def write_roster(self, file, port=None, without=(), host="127.0.0.1"):
        """Write a roster with the coordinator at `host`:`port`, and return its path.

        The parties named in `without` are omitted.
        """
        hub, *sites = (
            identity for name, identity in self.identities.items() if name not in without
        )
        cards = [
            PartyCertificate(hub.certificate, f"{host}:{port or self.port}"),
            *(identity.card for identity in sites),
        ]
        write_text(self.directory / file, TrustStore.from_cards(cards).to_toml())
        return self.directory / file

    def start_command(self, name, *arguments, **options):
        """Start `suel` with `arguments` as the party `name`. `options` are passed to Popen."""
        self.processes = [process for process in self.processes if process.returncode is None]
        process = subprocess.Popen(
            [*SUEL, *map(str, arguments)],
            cwd=self.directory,
            env=os.environ | {"SUEL_HOME": str(self.get_home(name).path)},
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        self.processes.append(process)
        return process

    def run_command(self, name, *arguments):
        """Run `suel` with `arguments` as the party `name`, and return the CompletedProcess."""
        return wait_for_process(self.start_command(name, *arguments))

    def start_coordinator(self, wait=True, **options):
        """Start `suel serve` and return the process, after it is listening if `wait`."""
        previous_start_count = len(self.read_log_events("listening"))
        with (self.directory / "hub.log").open("a") as log:
            self.coordinator = self.start_command("hub", "serve", stderr=log, **options)
        if wait:
            self.admin = poll_until(
                lambda: self.read_log_events("listening")[previous_start_count:]
            )[0]["admin"]
        return self.coordinator

    def read_log_events(self, event):
        """Return the entries of type `event` in the coordinator's JSON log."""
        path = self.directory / "hub.log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        entries = (json.loads(line) for line in lines if line.startswith("{"))
        return [entry for entry in entries if entry["event"] == event]

    def fetch_admin_page(self, path):
        """Return the text at `path` on the coordinator's admin HTTP server."""
        with build_opener(ProxyHandler({})).open(self.admin + path, timeout=30) as response:
            return response.read().decode()

    def save_tables(self, tables, suffix="parquet"):
        """Write each site's table to <site>.<suffix>, where `start_join` expects it."""
        for site, table in tables.items():
            getattr(table, f"write_{suffix}")(self.directory / f"{site}.{suffix}")

    def start_join(self, site, study, *options, suffix="parquet"):
        """Start `suel join` for `site` in `study`, and return the process."""
        output_directory = f"out/{study}/{site}"
        arguments = [
            f"{site}.{suffix}",
            "--study",
            study,
            "-o",
            output_directory,
            "--no-report",
            *options,
        ]
        return self.start_command(site, "join", *arguments)

    def load_model_json(self, study, site):
        """Return the parsed model.json that `site` wrote for `study`."""
        return json.loads((self.directory / "out" / study / site / "model.json").read_text())


def wait_for_process(process, seconds=100):
    """Wait up to `seconds` for `process`, and return its status and output."""
    stdout, stderr = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class Proxy:
    """A loopback TCP proxy to the port `target`, which can delay, close or stall connections.

    It adds `round_trip` seconds of latency, and closes a connection that is idle in either
    direction for `idle_seconds`.

    Attributes:
        port: The listening port, once the context is entered.
        downstream_budget: The bytes left to read from the server. Reads pause while negative.
        cuts: The number of times that the proxy has closed connections.
    """

    def __init__(self, target, round_trip=0.0, idle_seconds=None):
        self._target_port = target
        self._delay_seconds = round_trip / 2
        self._idle_timeout = idle_seconds
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self.downstream_budget = float("inf")
        self.cuts = 0

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._run_in_loop(
            asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *error):
        self._run_in_loop(self._close_server())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut_connections(self):
        """Abort all open connections. Safe to call from any thread."""
        self._loop.call_soon_threadsafe(self._abort_connections, self._writers)

    def _abort_connections(self, writers):
        """Abort the transport of each of `writers`, and count one cut if there are any."""
        self.cuts += bool(writers)
        for writer in writers:
            writer.transport.abort()

    def _run_in_loop(self, coroutine):
        """Run `coroutine` in the proxy's event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _close_server(self):
        """Stop listening, abort all connections, and cancel the remaining tasks."""
        self._server.close()
        self._abort_connections(self._writers)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _handle_connection(self, client_reader, client_writer):
        """Relay one client connection in both directions, until either ends."""
        writers = {client_writer}
        tasks = []
        with suppress(OSError, asyncio.CancelledError):
            server_reader, server_writer = await asyncio.open_connection(
                "127.0.0.1", self._target_port
            )
            writers.add(server_writer)
            self._writers |= writers
            for reader, writer in [(client_reader, server_writer), (server_reader, client_writer)]:
                queue = asyncio.Queue(1024)
                tasks.append(
                    asyncio.create_task(
                        self._read_into_queue(reader, queue, reader is server_reader)
                    )
                )
                tasks.append(asyncio.create_task(self._write_from_queue(queue, writer)))
            write_tasks = tasks[1::2]
            await asyncio.wait(write_tasks, return_when=asyncio.FIRST_COMPLETED)
        self._writers -= writers
        for task in tasks:
            task.cancel()
        for writer in writers:
            writer.close()

    async def _read_into_queue(self, reader, queue, downstream):
        """Put (delivery time, bytes) from `reader` in `queue`, and None at end of stream."""
        with suppress(OSError):
            while data := await self._read_chunk(reader):
                await queue.put((self._loop.time() + self._delay_seconds, data))
                if downstream:
                    self.downstream_budget -= len(data)
                while downstream and self.downstream_budget < 0:
                    await asyncio.sleep(0.1)
        await queue.put(None)

    async def _read_chunk(self, reader):
        """Return the next bytes from `reader`, or b"" at end of stream or on idle timeout."""
        try:
            return await asyncio.wait_for(reader.read(1 << 18), self._idle_timeout)
        except TimeoutError:
            self.cuts += 1
            return b""

    async def _write_from_queue(self, queue, writer):
        """Write each chunk in `queue` to `writer` at its delivery time, until None arrives."""
        with suppress(OSError):
            while item := await queue.get():
                delivery_time, data = item
                await asyncio.sleep(delivery_time - self._loop.time())
                writer.write(data)
                await writer.drain()
