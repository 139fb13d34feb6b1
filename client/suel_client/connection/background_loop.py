"""One event loop in a background thread, which runs every blocking call of the Python interface.

gRPC's poller fails if event loops are created and closed repeatedly, and a notebook's main thread
already runs a loop.
"""

import asyncio
import os
from collections.abc import Coroutine
from functools import cache
from threading import Lock, Thread
from typing import Any

from suel.errors import InputError

_startup_lock = Lock()


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the background loop, block until it ends, and return its result.

    An interrupt cancels it. Raises InputError in a process forked after the loop started.
    """
    with _startup_lock:
        loop, owner_pid = _get_or_start_loop()
    if owner_pid != os.getpid():
        coroutine.close()
        raise InputError(
            "This process was forked after a study, and neither gRPC nor polars works in such a "
            "copy. Start it with multiprocessing's spawn or forkserver method."
        )
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _get_or_start_loop() -> tuple[asyncio.AbstractEventLoop, int]:
    """Return the background event loop, starting it on first use, and the ID of its process."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="suel", daemon=True).start()
    return loop, os.getpid()
