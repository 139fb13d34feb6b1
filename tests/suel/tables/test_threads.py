"""SERIAL_BLAS limits BLAS to one thread, whichever thread enters it."""

import os
import subprocess
import sys

# Runs in a subprocess, where BLAS has two threads and nothing has limited them yet.
SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import numpy
from threadpoolctl import threadpool_info
from suel.tables.threads import SERIAL_BLAS

def get_limited_thread_count():
    with SERIAL_BLAS:
        return max((pool["num_threads"] for pool in threadpool_info()), default=1)

with ThreadPoolExecutor(1) as executor:
    worker_thread_count = executor.submit(get_limited_thread_count).result()
    print(worker_thread_count, get_limited_thread_count())
"""


def test_blas_can_be_limited_after_another_thread_has_limited_it():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    assert output.split() == [b"1", b"1"]
