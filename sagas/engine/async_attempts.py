"""Calling an ``async def`` activity, and cancelling it after its timeout."""

import asyncio
from collections.abc import Awaitable, Callable

from asgiref.sync import async_to_sync

from sagas.context import AbortSignal

_GRACE_SECONDS = 1.0
_CHECK_INTERVAL = 0.1  # polled, because the lease renewer can move the signal's deadline


class AttemptTimeoutError(TimeoutError):
    """An attempt was cancelled or abandoned. Its outcome is unknown, whatever ``fails_on`` contains."""


def call_async_activity(function: Callable[[], Awaitable[object]], signal: AbortSignal) -> object:
    return async_to_sync(_await_attempt)(function, signal)


async def _await_attempt(function: Callable[[], Awaitable[object]], signal: AbortSignal) -> object:
    async def expire_when_overdue() -> None:
        while not signal.is_overdue(_GRACE_SECONDS):
            await asyncio.sleep(_CHECK_INTERVAL)
        timeout.reschedule(0)

    timeout, watchdog = asyncio.timeout(None), asyncio.create_task(expire_when_overdue())
    try:
        async with timeout:
            return await function()
    except Exception as error:
        if timeout.expired():  # the activity may have converted the CancelledError
            raise AttemptTimeoutError("The attempt was cancelled 1 second after its abort signal was set.") from error
        raise
    finally:
        watchdog.cancel()
