"""Checked copies of the adapters that are loaded while serving.

Shards read only the copy, and compare it with its hash. So whatever happens to the files that the caller named, every
replica computes with the same bytes for as long as a request refers to them. Making a copy needs no torch.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.checkpoint.adapters import Adapter, parse_adapter, refusal
from engine.checkpoint.files import read_json
from engine.checkpoint.hub.snapshot import Snapshot, resolve
from engine.checkpoint.layout import adaptable_layers
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.tensors import Stored, list_tensors
from engine.errors import AdapterUnreadable, SetupError
from engine.types import StoredAdapter

if TYPE_CHECKING:
    import torch

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_LONGEST_NAME = 256
_CONFIG_BYTES = 2**20
_SLACK_BYTES = 2**24  # for the header, and so that a file that is only a little too large gets a more exact refusal
_BLOCK_BYTES = 2**20
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# Other requests multiply these weights by zero, which gives NaN if float16 has made one of them infinite.
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)


class AdapterFiles(NamedTuple):
    source: str  # where they are, for messages
    open: Callable[[str], BinaryIO | None]  # opens CONFIG or WEIGHTS, or gives None if there is no such file


def check_name(name: str, spec: ModelSpec) -> None:
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable() and name == name.strip()):
        raise SetupError(f"An adapter's name must be 1 to {_LONGEST_NAME} printable characters, with no outer spaces.")
    if name in spec.adapters:
        raise SetupError(f"The adapter {name} comes from --lora-adapters, so only that setting can change it.")


def folder_files(folder: Path, source: str) -> AdapterFiles:
    return AdapterFiles(source, lambda file: (folder / file).open("rb") if (folder / file).is_file() else None)


def hub_files(name: str, place: str, spec: ModelSpec, max_rank: int, patience: float | None = None) -> AdapterFiles:
    """Downloads `place`, a Hub id with an optional @REVISION. A branch is looked up again each time."""
    from huggingface_hub.utils import validate_repo_id  # slow to import

    repo, _, revision = place.partition("@")
    try:
        validate_repo_id(repo)
    except ValueError:
        raise SetupError(f"{repo:.200} is not a folder, nor a Hub id, which has the form OWNER/NAME.") from None
    snapshot = Snapshot(repo, resolve(repo, revision, patience, or_cached=False), patience)
    for file, size in snapshot.missing([CONFIG, WEIGHTS]).items():
        _size_check(name, file, spec, max_rank)(size)
    snapshot.fetch([CONFIG, WEIGHTS])
    return folder_files(snapshot.folder, f"{repo}@{snapshot.commit}")


def store_adapter(name: str, files: AdapterFiles, store: Path, spec: ModelSpec, max_rank: int) -> StoredAdapter:
    """Copy an adapter into a new folder of `store`. Raises a `SetupError`, and leaves nothing, unless it is usable."""
    folder, digest, source = store / uuid.uuid4().hex, hashlib.sha256(), files.source
    folder.mkdir()

    def copy(file: str) -> None:
        if not (opened := files.open(file)):
            pickle = ". An adapter_model.bin is a pickle, which only --lora-adapters takes" * (file == WEIGHTS)
            raise refusal(name, f"{source} has no {file}{pickle}")
        with opened, (folder / file).open("wb") as out:
            check_size = _size_check(name, file, spec, max_rank)
            for block in iter(partial(opened.read, _BLOCK_BYTES), b""):
                check_size(out.tell() + len(block))
                digest.update(block)
                out.write(block)
            out.flush()
            os.fsync(out.fileno())

    try:
        copy(CONFIG)
        copy(WEIGHTS)
        list_tensors(folder / WEIGHTS)  # safetensors checks the header, which `_entries` then trusts
        rank = _check(name, read_json(folder / CONFIG), np.memmap(folder / WEIGHTS, mode="r").data, spec, max_rank)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, SetupError):  # the caller knows the files by their own folder
            raise type(error)(str(error).replace(str(folder), source)) from None
        raise
    return StoredAdapter(name, str(folder), digest.hexdigest(), rank, source, int(time.time()))


def read_stored(stored: StoredAdapter, spec: ModelSpec, max_rank: int) -> Adapter:
    """The files are read into memory, since a mapping would crash the process if its file went away."""
    try:
        config, data = (Path(stored.folder, file).read_bytes() for file in (CONFIG, WEIGHTS))
        digest = hashlib.sha256(config)
        digest.update(data)
        if digest.hexdigest() != stored.sha256:
            raise refusal(stored.name, f"its copy in {stored.folder} has been changed. Load it again")
        return _parse(stored.name, json.loads(config), memoryview(data), spec, max_rank)
    except OSError as error:
        problem = f"a shard cannot read {stored.folder}: {error.strerror}. Every node must share --lora-store"
        raise AdapterUnreadable(str(refusal(stored.name, problem))) from None
    except SetupError as error:
        raise AdapterUnreadable(str(error)) from None


def _size_check(name: str, file: str, spec: ModelSpec, max_rank: int) -> Callable[[int], None]:
    """The weights may be as large as those of an adapter of `max_rank` on every layer, in float32."""
    layers = adaptable_layers(replace(spec, language_model_only=False)).values()
    values = max_rank * sum(layer.shape[0] + math.prod(layer.shape[1:]) for layer in layers)
    most, why = _CONFIG_BYTES, ""
    if file == WEIGHTS:
        most, why = _SLACK_BYTES + 4 * values, f", so it holds whole layers, or its rank is above {max_rank}"
        why += " (--max-lora-rank)"

    def check(size: int) -> None:
        if size > most:
            raise refusal(name, f"its {file} has more than {most} bytes{why}")

    return check


def _check(name: str, config: dict[str, Any], data: memoryview, spec: ModelSpec, max_rank: int) -> int:
    """Returns the adapter's highest rank."""
    updates = _parse(name, config, data, spec, max_rank).values()
    most_scale = max(1, *(abs(update.scale) for update in updates))
    for tensor, entry in _entries(data).items():
        if entry["dtype"] not in _DTYPES:
            raise refusal(name, f"its {tensor} is in {entry['dtype']}, and not in one of {', '.join(_DTYPES)}")
        largest = float(np.abs(_values(data, entry)).max(initial=0)) * (most_scale if ".lora_B" in tensor else 1)
        if not largest <= _LARGEST_WEIGHT:
            raise refusal(name, f"its {tensor} has values that are not finite in float16. Did its training diverge?")
    return max(update.rank for update in updates)


def _parse(name: str, config: dict[str, Any], data: memoryview, spec: ModelSpec, max_rank: int) -> Adapter:
    tensors = {tensor: Stored(tuple(e["shape"]), partial(_tensor, data, e)) for tensor, e in _entries(data).items()}
    adapter = parse_adapter(name, config, tensors, spec)
    if (rank := max(update.rank for update in adapter.values())) > max_rank:
        raise refusal(name, f"its rank is {rank}, and the limit is {max_rank} (--max-lora-rank)")
    return adapter


def _entries(data: memoryview) -> dict[str, dict[str, Any]]:
    """A safetensors file's header. The library's own readers need torch for bfloat16, or copy every tensor."""
    header = json.loads(bytes(data[8 : _data_start(data)]))
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def _data_start(data: memoryview) -> int:
    return 8 + int.from_bytes(data[:8], "little")


def _values(data: memoryview, entry: dict[str, Any]) -> NDArray[np.float32]:
    start, end = (_data_start(data) + offset for offset in entry["data_offsets"])
    raw = np.frombuffer(data[start:end], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return (raw.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else raw.astype(np.float32)


def _tensor(data: memoryview, entry: dict[str, Any]) -> torch.Tensor:
    import torch

    return torch.from_numpy(_values(data, entry))
