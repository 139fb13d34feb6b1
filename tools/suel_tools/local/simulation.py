"""`suel simulate`: the coordinator in this process, and each site in a process of its own."""

import asyncio
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from threading import Thread
from typing import Any
lazy from multiprocessing import forkserver
lazy from multiprocessing.context import ForkServerContext, SpawnContext

from suel.errors import PeerError, SuelError
lazy import suel
lazy from suel import Table
lazy from suel_client import Outcome
lazy from suel_client.api import join
lazy from suel_client.context import ProgressCallback
lazy from suel_tools.local.cluster import start_local_cluster

STUDY_NAME = "simulation"
# Seconds to wait for the site that caused a failure, once another has relayed it.
ERROR_TIMEOUT_SECONDS = 10


def run_simulation(
    files: Mapping[str, Path | None],
    reading: Mapping[str, Any],
    terms: Mapping[str, Any],
    progress: ProgressCallback,
    on_tables: Callable[[dict[str, Table]], None] = lambda tables: None,
) -> dict[str, Outcome]:
    """Run a study with one process for each site, and return the outcomes by site name.

    `files` maps each site to its table, or to None for a helper. `reading` has the keywords for
    `suel.read`, and `terms` those for `join`. `on_tables` is called with the columns that all sites
    read.
    """
    context = _make_process_context(len(files))

    # The fork server now loads the sites' libraries, while this process loads its own.
    async def run_site_processes() -> dict[str, Outcome]:
        """Start the coordinator and the sites, and wait for each site's outcome."""
        async with start_local_cluster(files) as cluster:
            # The sites must end before their homes are deleted.
            with _start_site_processes(context, len(files)) as pipes:
                sites_by_pipe = dict(zip(pipes, files, strict=True))
                for pipe, site in sites_by_pipe.items():
                    pipe.send((files[site], reading, {**terms, **cluster.get_join_options(site)}))
                table_count = sum(file is not None for file in files.values())
                return await asyncio.to_thread(
                    _collect_outcomes, sites_by_pipe, table_count, progress, on_tables
                )

    return asyncio.run(run_site_processes())


@contextmanager
def _start_site_processes(
    context: SpawnContext | ForkServerContext, count: int
) -> Iterator[list[Connection]]:
    """Yield a pipe to each of `count` new site processes, which are killed when the block ends."""
    processes, pipes = [], []
    try:
        for _ in range(count):
            parent_end, child_end = context.Pipe()
            processes.append(
                context.Process(target=_run_site_process, args=[child_end], daemon=True)
            )
            processes[-1].start()
            child_end.close()
            pipes.append(parent_end)
        yield pipes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _make_process_context(site_count: int) -> SpawnContext | ForkServerContext:
    """Return a multiprocessing context for `site_count` sites, which share the machine's cores.

    A running gRPC cannot survive a fork, so Linux uses a fork server that only imports it.
    """
    thread_count = str(max(1, (os.cpu_count() or 1) // site_count))
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ.setdefault(variable, thread_count)
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")

    forkserver.set_forkserver_preload(["suel_tools.local.preloading"])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _collect_outcomes(
    sites_by_pipe: Mapping[Connection, str],
    table_count: int,
    progress: ProgressCallback,
    on_tables: Callable[[dict[str, Table]], None],
) -> dict[str, Outcome]:
    """Receive the sites' messages until each has ended, and return their outcomes by name.

    `on_tables` is called once `table_count` sites have read their tables. An error is raised from
    the site that caused it if possible, and else as another site relayed it.
    """
    running, tables, outcomes, relayed_error = list(sites_by_pipe), {}, {}, None
    while running:
        # A site that was rejected leaves the others waiting for it.
        if not (ready := wait(running, ERROR_TIMEOUT_SECONDS if relayed_error else None)):
            break
        for pipe in [pipe for pipe in running if pipe in ready]:
            site = sites_by_pipe[pipe]
            try:
                kind, content = pipe.recv()
            except EOFError, ConnectionError:
                raise PeerError(f"The process of {site} died, most likely for memory.") from None
            if kind == "progress":
                if pipe is running[0]:
                    progress(*content)
            elif kind == "table":
                tables[site] = content
                if len(tables) == table_count:
                    on_tables(dict(sorted(tables.items())))
            elif kind == "error" and not content.is_relayed:
                raise type(content)(f"At {site}: {content}")
            else:
                running.remove(pipe)
                if kind == "error":
                    relayed_error = content
                else:
                    outcomes[site] = content
    if relayed_error:
        raise relayed_error
    return {site: outcomes[site] for site in sites_by_pipe.values()}


def _run_site_process(pipe: Connection) -> None:
    """Receive a file and options from `pipe`, join the study, and send back the result."""

    def read_site_table(**study_options: Any) -> Table:
        """Read this site's file with `study_options`, and send its metadata to the parent."""
        table = suel.read(file, partial=True, **reading | study_options)
        pipe.send(("table", table.copy_header()))
        return table

    def exit_with_parent() -> None:
        """Block until the parent closes the pipe, then end this process."""
        pipe.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    file, reading, options = pipe.recv()
    Thread(target=exit_with_parent, daemon=True).start()
    try:
        outcome = join(
            read_site_table if file else None,
            study=STUDY_NAME,
            progress=lambda stage, fraction: pipe.send(("progress", (stage, fraction))),
            **options,
        )
    except SuelError as error:
        pipe.send(("error", error))
    else:
        pipe.send(("outcome", replace(outcome, ids=None) if outcome.scores is None else outcome))
