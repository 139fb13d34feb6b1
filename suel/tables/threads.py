"""Running a pass on several threads, which NumPy allows by releasing the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from itertools import chain, islice
from threading import RLock
from typing import Any
lazy from concurrent.futures import Future, ThreadPoolExecutor

lazy from threadpoolctl import ThreadpoolController

# A pass is limited by memory bandwidth well before it runs out of cores.
MAX_THREADS = 8
# The largest allocation that still raises glibc's dynamic mmap threshold.
MAX_MMAP_THRESHOLD_BYTES = 31 << 20
# On matrices up to this size BLAS threads gain little, and then busy-wait through the next pass.
MAX_SERIAL_BLAS_PREDICTORS = 800


def raise_mmap_threshold(size_bytes: int) -> None:
    """Make glibc reuse the memory of temporary arrays that total up to twice `size_bytes`.

    Until it has freed one allocation of that size, glibc returns such arrays to the operating
    system, and each new one incurs page faults again. The allocation made here is never touched, so
    it costs nothing.
    """
    bytes(min(size_bytes, MAX_MMAP_THRESHOLD_BYTES))


raise_mmap_threshold(12 << 20)  # Enough for the temporary arrays of a pass.


class _SerialBlas:
    """A reference-counted context manager that limits BLAS to one thread while it has users."""

    def __init__(self) -> None:
        """Start with no users and no limit."""
        self._lock = RLock()
        self._user_count = 0
        self._limit_stack = ExitStack()

    def __enter__(self) -> None:
        """Count one more user, and limit BLAS to one thread if it is the first."""
        with self._lock:
            if not self._user_count:
                # Only when used as a context manager does the limiter release its control of BLAS,
                # so that another thread can take it.
                limiter = self._threadpool_controller.limit(limits=1, user_api="blas")
                self._limit_stack.enter_context(limiter)
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        """Count one user fewer, and restore the BLAS thread count if it was the last."""
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._limit_stack.close()

    @cached_property
    def _threadpool_controller(self) -> Any:
        """The threadpoolctl controller of the loaded BLAS libraries, created on first use."""
        return ThreadpoolController()


SERIAL_BLAS = _SerialBlas()


def limit_blas_threads_if_small(predictor_count: int) -> AbstractContextManager[None]:
    """Return a context that limits BLAS to one thread, or a no-op if `predictor_count` is large."""
    return SERIAL_BLAS if predictor_count <= MAX_SERIAL_BLAS_PREDICTORS else nullcontext()


def map_in_threads[A, B](
    function: Callable[[A], B], items: Iterator[A], max_threads: int = MAX_THREADS
) -> Iterator[B]:
    """Yield `function(item)` for each of `items` in order, computed on up to `max_threads` threads.

    About one item per thread is in memory at a time. A single item runs on the calling thread.
    """
    thread_count = min(max_threads, _get_core_count())
    first_items = list(islice(items, 2))
    if thread_count == 1 or len(first_items) < 2:
        yield from map(function, chain(first_items, items))
        return

    pending: deque[Future[B]] = deque()
    with SERIAL_BLAS, ThreadPoolExecutor(thread_count) as executor:
        for item in chain(first_items, items):
            pending.append(executor.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _get_core_count() -> int:
    """Return OMP_NUM_THREADS if it is a positive integer, else the number of usable CPU cores."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
