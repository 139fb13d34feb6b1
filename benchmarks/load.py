"""Load tests of a coordinator process: stalled readers, many sites, many studies and latency.

python benchmarks/load.py [stalled] [crowd] [soak] [latency]
"""

import argparse
import asyncio
import gc
import os
import tempfile
import time
from contextlib import suppress

os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
import numpy as np
import psutil

import suel
from resource_usage import read_peak_megabytes
from suel_client import budget
from suel_client.connection import background_loop
from suel_client.connection.connector import open_grpc_channel
from suel_client.context_builder import build_study_context
from suel_client.runner import join_async
from suel_client.storage.state_directory import read_roster
from suel_proto.config.study_config import StudyConfig
from suel_proto.transport import messages
from suel_proto.transport.link import MAX_FRAME_BYTES
from suel_proto.v1 import coordinator_pb2 as wire
from suel_proto.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from support.consortium import (
    Consortium,
    Proxy,
    make_score_table,
    split_by_columns,
    split_by_rows,
    wait_for_process,
)

SITES = ["a", "b", "c", "d", "e"]


async def run_study(consortium, study, tables, **terms):
    """Join `study` at each site in `tables`, and return the first site's model.

    The sites run in this process, which is far cheaper than a process for each.
    """
    options = {"roster": read_roster(consortium.roster), "participants": list(tables), **terms}
    contexts = [
        build_study_context(study=study, home=consortium.get_home(site).path, **options)
        for site in tables
    ]
    outcomes = await asyncio.gather(*map(join_async, contexts, tables.values(), strict=True))
    return outcomes[0].model


def is_within_noise(model, table):
    """Return whether the RMS error of the model's correlations is below twice its noise level.

    The reference is a local fit of `table`.
    """
    error = model.correlation - suel.fit(table).correlation
    return np.sqrt(np.mean(error**2)) < 2 * model.diagnostics.noise


def benchmark_stalled_reader(directory, study_count=1, gigabytes=2):
    """Print the coordinator's peak memory when a site ignores flow control.

    In each study, site c never reads, and site a sends it frames regardless of credit, up to
    `gigabytes` over all studies. Another study must finish meanwhile.
    """
    channels = []

    async def open_join_call(consortium, site, study, roster_path):
        """Open a raw Join stream for `site`, send its Hello for `study`, and return the call."""
        terms = StudyConfig(participants=SITES[:3]).resolve_defaults(SITES)
        roster = read_roster(roster_path)
        channel = open_grpc_channel(consortium.get_home(site).load_site_member(roster))
        channels.append(channel)
        call = CoordinatorServiceStub(channel).Join()
        hello = wire.Hello(
            protocol=messages.PROTOCOL_VERSION,
            study=study,
            terms=terms.to_json(),
            certificates=roster.hash_certificates(terms.participants),
        )
        await call.write(wire.JoinRequest(hello=hello))
        return call

    async def send_frames(call):
        """Wait for the study to start, then write frames for site c for up to 20 seconds."""
        while not (await call.read()).HasField("start"):
            pass
        frame = wire.Frame(attempt=1, peer="c", data=bytes(MAX_FRAME_BYTES))
        request = wire.JoinRequest(frame=frame)
        with suppress(TimeoutError, grpc.aio.AioRpcError, asyncio.InvalidStateError):
            async with asyncio.timeout(20):
                for _ in range(gigabytes * 1024 // study_count):
                    await call.write(request)

    async def run_scenario(consortium, proxy):
        """Stall site c behind `proxy`, start the senders, and run an unrelated study."""
        proxied_roster = consortium.write_roster("proxied.toml", proxy.port)
        calls = {"c": [], "b": [], "a": []}
        for index in range(study_count):
            for site, site_calls in calls.items():
                roster = proxied_roster if site == "c" else consortium.roster
                site_calls.append(await open_join_call(consortium, site, f"stalled{index}", roster))
        proxy.downstream_budget = 0
        senders = asyncio.gather(*map(send_frames, calls["a"]))
        await asyncio.sleep(2)
        table, _ = make_score_table(100_000, 30)
        await run_study(consortium, "other", split_by_columns(table, SITES[2:]))
        await senders
        await asyncio.gather(*(channel.close() for channel in channels))

    with Consortium(directory, SITES) as consortium, Proxy(consortium.port) as proxy:
        coordinator = consortium.start_coordinator()
        background_loop.run_blocking(run_scenario(consortium, proxy))
        peak_megabytes = read_peak_megabytes(coordinator.pid)
    print(
        f"{gigabytes} GB offered to stalled readers: peak {peak_megabytes:.0f} MB, "
        "and another study finished"
    )


def benchmark_many_sites(directory, study_count=20):
    """Print the time of concurrent ten-site column studies, then of one row study of all sites."""
    sites = [f"site{index:03}" for index in range(10 * study_count)]
    table, _ = make_score_table(20_000, 10)
    small_table = table[:2000]

    async def run_concurrent_studies(consortium):
        """Run the column studies on disjoint sets of sites, and return their models."""
        studies = []
        for index in range(study_count):
            tables = split_by_columns(small_table, sites[index::study_count])
            studies.append(run_study(consortium, f"s{index}", tables))
        return await asyncio.gather(*studies)

    with Consortium(directory, sites) as consortium:
        coordinator = consortium.start_coordinator()
        start = time.perf_counter()
        models = background_loop.run_blocking(run_concurrent_studies(consortium))
        assert all(is_within_noise(model, small_table) for model in models)
        seconds = time.perf_counter() - start
        print(f"{len(sites)} sites in {study_count} studies at once: {seconds:.1f} s")

        start = time.perf_counter()
        model = background_loop.run_blocking(
            run_study(consortium, "all", split_by_rows(table, sites), split="rows")
        )
        assert is_within_noise(model, table)
        print(f"{len(sites)} sites in one row study: {time.perf_counter() - start:.1f} s")
        print(f"The coordinator's peak: {read_peak_megabytes(coordinator.pid):.0f} MB")


def benchmark_soak(directory, study_count=500, report_interval=100):
    """Print the coordinator's memory and file descriptors every `report_interval` studies."""
    table, _ = make_score_table(2000, 9)
    tables = split_by_columns(table, SITES[:3])

    async def run_studies(consortium, coordinator):
        """Run the studies in sequence, and report on the psutil process `coordinator`."""
        for number in range(1, study_count + 1):
            await run_study(consortium, f"s{number}", tables)
            if number % report_interval == 0:
                # The sites share this process, so their sockets close on garbage collection.
                gc.collect()
                await asyncio.sleep(1)
                megabytes = coordinator.memory_info().rss / 1e6
                descriptor_count = coordinator.num_fds()
                print(f"after {number} studies: {megabytes:.0f} MB, {descriptor_count} descriptors")

    with Consortium(directory, SITES[:3]) as consortium:
        for site in tables:
            budget(home=consortium.get_home(site).path, set=100)
        coordinator = psutil.Process(consortium.start_coordinator().pid)
        background_loop.run_blocking(run_studies(consortium, coordinator))


def benchmark_latency(directory):
    """Print the time of a five-site study, on loopback and with 100 ms round trips."""
    with (
        Consortium(directory, SITES) as consortium,
        Proxy(consortium.port, round_trip=0.1) as proxy,
    ):
        table, _ = make_score_table(200_000, 50)
        consortium.save_tables(split_by_columns(table, SITES))
        consortium.start_coordinator()
        for study, description, roster in [
            ("direct", "direct", consortium.roster),
            ("slow", "100 ms round trips", consortium.write_roster("slow.toml", proxy.port)),
        ]:
            start = time.perf_counter()
            processes = [consortium.start_join(site, study, "--roster", roster) for site in SITES]
            for process in processes:
                assert wait_for_process(process).returncode == 0
            print(f"200,000 × 50, five sites, {description}: {time.perf_counter() - start:.1f} s")


BENCHMARKS = {
    "stalled": benchmark_stalled_reader,
    "crowd": benchmark_many_sites,
    "soak": benchmark_soak,
    "latency": benchmark_latency,
}


def main():
    """Run the load tests named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=", ".join(BENCHMARKS))
    for name in parser.parse_args().parts or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[name](directory)


if __name__ == "__main__":
    main()
