"""Concurrent execution of asyncio tasks, with cancellation on failure."""

import asyncio
from collections.abc import Awaitable


async def gather_or_cancel[T](*awaitables: Awaitable[T]) -> list[T]:
    """Run `awaitables` concurrently and return their results in order.

    Unlike `asyncio.gather`, the first exception cancels the rest. Unlike `asyncio.TaskGroup`, it is
    raised without being wrapped in an ExceptionGroup.
    """
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(*tasks)


async def cancel_and_wait[T](*tasks: asyncio.Future[T]) -> None:
    """Cancel `tasks` and wait until they end, discarding their results and exceptions."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
