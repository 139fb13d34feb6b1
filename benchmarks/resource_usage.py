"""Wall time, CPU time and peak memory of a command and its child processes. Linux only."""

import re
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Measurement:
    """The resource usage and the output (stdout and stderr) of one run of a command."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float  # Of the largest single process.
    output: str


def read_peak_megabytes(pid):
    """Return the peak resident memory of process `pid` in MB, or 0 if it reports none."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0.0


def measure_command(command, repeats=1, **popen_options):
    """Run `command` `repeats` times, and return the measurement with the least wall time."""
    measurements = (_measure_once(command, **popen_options) for _ in range(repeats))
    return min(measurements, key=lambda measurement: measurement.wall_seconds)


def _read_system_cpu_seconds():
    """Return the machine's total CPU time, which includes children that nobody waits for."""
    times = psutil.cpu_times()
    return times.user + times.system + times.softirq


def _measure_once(command, **popen_options):
    """Run `command` and return its Measurement. Raise RuntimeError if it fails."""
    memory_samples = [0.0]
    finished = threading.Event()

    def poll_memory(process):
        """Sample the peak memory of `process` and its descendants until the command ends."""
        # getrusage is no substitute: a child's ru_maxrss starts from that of its parent.
        while not finished.wait(0.1):
            with suppress(psutil.Error, OSError):
                process_tree = [process, *process.children(recursive=True)]
                memory_samples.extend(read_peak_megabytes(member.pid) for member in process_tree)

    with tempfile.TemporaryFile("w+") as output_file:
        cpu_start = _read_system_cpu_seconds()
        wall_start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output_file, stderr=output_file, **popen_options
        )
        threading.Thread(
            target=poll_memory, args=[psutil.Process(process.pid)], daemon=True
        ).start()
        process.wait()
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = _read_system_cpu_seconds() - cpu_start
        finished.set()
        output_file.seek(0)
        output = output_file.read()
    if process.returncode:
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{output}")
    return Measurement(wall_seconds, cpu_seconds, max(memory_samples), output)
