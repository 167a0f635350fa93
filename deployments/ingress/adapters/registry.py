"""The folder in which a model's loaded adapters are kept: a copy of each, and one file that gives them their names.

No process holds the set. So it is the same for every ingress, and it outlives them all, and their cluster too.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from deployments.settings import Settings
from engine.checkpoint.files import parse_adapters
from engine.disk_cache import write_whole
from engine.errors import SetupError
from engine.types import StoredAdapter

FORMAT = 1
KEPT_SECONDS = 300  # how long a copy that has no name outlives its last use
_COPY = re.compile("[0-9a-f]{32}")


class Registry:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._file = self.folder / "adapters.json"
        self._parsed: tuple[bytes | None, dict[str, StoredAdapter]] = None, {}

    def create(self) -> None:
        """Only the application's builder calls this. So a node that cannot `read` does not share the folder."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                if not self._file.exists():
                    self._write({})
        except OSError as error:
            raise SetupError(f"Cannot write to {self.folder} (--lora-store): {error.strerror}.") from None

    def read(self) -> dict[str, StoredAdapter]:
        """The file is opened each time, so that a change shows as soon as its caller has a reply."""
        try:
            text, (known, adapters) = self._file.read_bytes(), self._parsed
            if text != known:
                self._parsed = text, (adapters := self._parse(text))
            return adapters
        except OSError as error:
            problem = f"{error.strerror}. Every node must share --lora-store"
        except (ValueError, KeyError, TypeError) as error:
            problem = f"it is damaged, or comes from a later release ({error!r})"
        raise SetupError(f"The list of loaded adapters, {self._file}, cannot be read: {problem}.")

    @contextmanager
    def editing(self) -> Iterator[dict[str, StoredAdapter]]:
        """Changes to the dictionary are saved, unless the block raises. One process edits at a time."""
        with self._locked():
            before = self.read()
            yield (after := dict(before))
            self.keep(set(before.values()) - set(after.values()))
            self._write(after)

    def keep(self, adapters: Iterable[StoredAdapter]) -> None:
        """Mark these copies as used now."""
        for adapter in adapters:
            with suppress(FileNotFoundError):
                os.utime(adapter.folder)

    def sweep(self) -> None:
        """Delete the copies that have no name, and that nobody has written or used for `KEPT_SECONDS`."""
        named = {adapter.folder for adapter in self.read().values()}
        for copy in self.folder.iterdir():
            if _COPY.fullmatch(copy.name) and str(copy) not in named:
                with suppress(FileNotFoundError):  # another ingress was quicker
                    if max(path.stat().st_mtime for path in (copy, *copy.iterdir())) < time.time() - KEPT_SECONDS:
                        shutil.rmtree(copy)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # it is released when the file closes, even if the process is killed
            yield

    def _parse(self, text: bytes) -> dict[str, StoredAdapter]:
        if (content := json.loads(text))["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']}, and not {FORMAT}")
        entries = (entry | {"folder": str(self.folder / entry["folder"])} for entry in content["adapters"])
        return {entry["name"]: StoredAdapter(**entry) for entry in entries}

    def _write(self, adapters: dict[str, StoredAdapter]) -> None:
        entries = [asdict(adapter) | {"folder": Path(adapter.folder).name} for adapter in adapters.values()]
        write_whole(self._file, json.dumps({"format": FORMAT, "adapters": entries}, indent=1).encode())


def prepare_store(settings: Settings) -> Settings:
    """Returns the settings with `lora_store` narrowed to this model's own folder, so that no other inherits adapters.

    The revision counts as it was given, or a new model card on the Hub would unload every adapter at the next update.
    Settings that would break an adapter that is already loaded are refused.
    """
    if not settings.allow_runtime_lora_updating:
        return settings
    if not settings.api_key:
        raise SetupError("--allow-runtime-lora-updating needs a key in API_KEY, or anyone could change the answers.")
    if not settings.lora_store:
        raise SetupError("--allow-runtime-lora-updating needs --lora-store, a folder that every node shares.")
    model = f"{settings.model_id}@{settings.revision or 'main'}"
    readable = re.sub(r"[^\w.-]+", "-", model, flags=re.ASCII)[-80:].lstrip(".-")
    folder = os.path.join(settings.lora_store, f"{readable}-{hashlib.sha256(os.fsencode(model)).hexdigest()[:16]}")
    (registry := Registry(folder)).create()
    taken = {*settings.model_names, *parse_adapters(settings.lora_adapters)}
    for name, adapter in registry.read().items():
        if name in taken:
            problem = "--served-model-name or --lora-adapters now has its name"
        elif adapter.rank > settings.max_lora_rank:
            problem = f"its rank of {adapter.rank} is above --max-lora-rank"
        else:
            continue
        raise SetupError(f"The adapter {name} is loaded in {registry.folder}, but {problem}. Unload it first.")
    return settings.model_copy(update={"lora_store": folder})


@contextmanager
def local_store(settings: Settings) -> Iterator[Settings]:
    """A server on one machine needs no --lora-store. Without one, its adapters end with it."""
    with ExitStack() as stack:
        if settings.allow_runtime_lora_updating and not settings.lora_store:
            folder = stack.enter_context(TemporaryDirectory(prefix="qwen2vl-adapters-", ignore_cleanup_errors=True))
            settings = settings.model_copy(update={"lora_store": folder})
        yield prepare_store(settings)
