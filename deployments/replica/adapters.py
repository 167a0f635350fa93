"""`AdapterReader` has the shards read adapters beside their steps, so that a slow file stalls nobody's decoding."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable

from engine.core import EngineCore
from engine.errors import AdapterUnreadable
from engine.types import AdapterLoad

logger = logging.getLogger(__name__)


class AdapterReader:
    def __init__(
        self, core: EngineCore, read: Callable[[AdapterLoad], Awaitable[None]], fail: Callable[[str, Exception], None]
    ) -> None:
        """`fail` ends the call of a request whose adapter could not be read."""
        self._core, self._read, self._fail = core, read, fail
        self._reading: set[asyncio.Task[None]] = set()
        self._own_context = contextvars.copy_context()

    def advance(self) -> None:
        """Call it whenever a request has come or gone, or a step has ended."""
        for load in self._core.place_adapters():
            # Ray cancels the calls that were made in the context of a request whose client leaves.
            self._reading.add(task := asyncio.create_task(self._load(load), context=self._own_context.copy()))
            task.add_done_callback(self._reading.discard)

    async def _load(self, load: AdapterLoad) -> None:
        try:
            await self._read(load)
        except Exception as error:
            logger.error("The shards could not read the adapter %r: %s", load.adapter.name, error)
            # Any other error is taken for a shard's, and the ingress then tries the request again.
            cause = (
                error if isinstance(error, AdapterUnreadable) else ConnectionError("A shard failed to read an adapter.")
            )
            for request_id in self._core.scheduler.adapters.failed(load):
                self._fail(request_id, cause)
        else:
            self._core.adapter_loaded(load)
        self.advance()
