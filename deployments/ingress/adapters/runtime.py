"""`RuntimeAdapters`: an ingress's way to load, unload and look up adapters. No file is touched on the event loop."""

import asyncio
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from deployments.ingress.adapters.registry import KEPT_SECONDS, Registry
from deployments.ingress.adapters.sources import find_files
from deployments.ingress.errors import ApiError
from deployments.settings import Settings
from engine.checkpoint.hub.retries import HubError
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.stored_adapters import check_name, store_adapter
from engine.errors import RequestError, SetupError
from engine.types import StoredAdapter

logger = logging.getLogger(__name__)

T = TypeVar("T")
MAX_ADAPTERS = 1024
_NAMES_LISTED = 20
_THREADS = 4


class RuntimeAdapters:
    """A request carries its `StoredAdapter` to the replica, which reads the copy when it first needs it.

    So no replica has to be told of a change, and one that starts later, or from zero, has the same set.
    """

    def __init__(self, settings: Settings, spec: ModelSpec) -> None:
        assert settings.api_key
        assert settings.lora_store, "the settings come from `prepare_store`"
        self._settings, self._spec, self.registry = settings, spec, Registry(settings.lora_store)
        self.registry.read()  # an ingress that does not share the folder must not start
        # They are apart, so that a slow download delays no lookup, and a stuck volume no request for the base model.
        self._loads, self._lookups = (ThreadPoolExecutor(_THREADS, f"adapter-{job}") for job in ("loads", "lookups"))
        self.in_use: Counter[StoredAdapter] = Counter()
        self._upkeep: asyncio.Task[None] | None = None

    async def loaded(self) -> dict[str, StoredAdapter]:
        return await self._run(self._lookups, self.registry.read)

    async def find(self, name: str) -> StoredAdapter:
        if name in (loaded := await self.loaded()):
            return loaded[name]
        names = [*self._settings.model_names, *self._spec.adapters, *loaded]
        listed = ", ".join(names[:_NAMES_LISTED]) + " and more at /v1/models" * (len(names) > _NAMES_LISTED)
        raise ApiError(404, f"There is no model {name!r:.100}; there are {listed}.", code="model_not_found")

    @contextmanager
    def using(self, adapter: StoredAdapter) -> Iterator[None]:
        """Keeps the copy even if it is unloaded, since the request may yet need another replica to read it."""
        self.in_use[adapter] += 1
        try:
            yield
        finally:
            self.in_use -= Counter([adapter])

    async def load(self, name: str, place: str, replace: bool) -> None:
        stored = await self._run(self._loads, partial(self._load, name, place, replace))
        logger.info("Loaded the adapter %r, of rank %d, from %r.", name, stored.rank, stored.source)

    async def unload(self, name: str) -> None:
        await self._run(self._lookups, partial(self._unload, name))
        logger.info("Unloaded the adapter %r.", name)

    def _load(self, name: str, place: str, replace: bool) -> StoredAdapter:
        with _callers_fault("lora_name"):
            check_name(name, self._spec)
        _check_room(self.registry.read(), name, replace)  # before the download too
        with _callers_fault("lora_path"):
            files = find_files(name, place, self._settings, self._spec)
            stored = store_adapter(name, files, self.registry.folder, self._spec, self._settings.max_lora_rank)
        try:
            with self.registry.editing() as adapters:
                _check_room(adapters, name, replace)
                adapters[name] = stored
        except RequestError:
            shutil.rmtree(stored.folder)
            raise
        return stored

    def _unload(self, name: str) -> None:
        with _callers_fault("lora_name"):
            check_name(name, self._spec)
        with self.registry.editing() as adapters:
            if not adapters.pop(name, None):
                raise ApiError(404, f"The lora adapter '{name}' cannot be found.", "lora_name", "adapter_not_found")

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        self._upkeep = self._upkeep or asyncio.create_task(self._keep_up())
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        except (SetupError, OSError) as error:
            cause = str(error) if isinstance(error, SetupError) else f"The adapters' storage failed: {error}."
            logger.error("%s", cause)
            raise ApiError(503, cause, code="adapter_store_unavailable") from None

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(KEPT_SECONDS / 5)
            try:
                await asyncio.get_running_loop().run_in_executor(self._lookups, self.tidy, list(self.in_use))
            except (SetupError, OSError) as error:
                logger.warning("The copies of unloaded adapters could not be tidied: %s", error)

    def tidy(self, in_use: list[StoredAdapter]) -> None:
        self.registry.keep(in_use)
        self.registry.sweep()


def _check_room(adapters: dict[str, StoredAdapter], name: str, replace: bool) -> None:
    if name in adapters and not replace:  # vLLM's clients look for the first sentence
        message = f"The lora adapter '{name}' has already been loaded. To replace it, set load_inplace to true."
        raise RequestError(message, "lora_name")
    if name not in adapters and len(adapters) >= MAX_ADAPTERS:
        raise RequestError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit. Unload one first.")


@contextmanager
def _callers_fault(field: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        if isinstance(error, HubError) and error.kind != "refused":
            raise ApiError(503, str(error), field, "hub_unavailable") from None
        raise RequestError(str(error), field) from None
