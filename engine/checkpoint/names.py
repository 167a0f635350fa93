"""Reads a checkpoint's tensor names, and what they imply about the model. Planning uses this, so it has no torch."""

import pickletools
import re
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from engine.checkpoint.layout import EMBEDDING, MTP, OUTPUT_HEAD, published_name
from engine.checkpoint.spec import ModelSpec
from engine.errors import SetupError

# What a quantizer stores in place of a layer's weight, or beside it.
QUANTIZED_PARTS = re.compile(
    r"(.*?)\.(qweight|qzeros|scales|g_idx|weight_(?:scale|scale_inv|packed|shape|zero_point|g_idx)|weight\..*)"
)


def as_stored(spec: ModelSpec, stored_names: Iterable[str]) -> ModelSpec:
    """The files overrule the config on whether the output head is tied, and on which layers are quantized."""
    if not (names := {published_name(name) for name in stored_names}):
        return spec
    quantized = {match[1] for name in names if (match := QUANTIZED_PARTS.fullmatch(name))}
    if all(f"{layer}.weight" in names or layer in quantized for layer in (EMBEDDING, OUTPUT_HEAD)):
        spec = replace(spec, text=replace(spec.text, tied_embeddings=False))
    if spec.quantization:
        layers = frozenset(layer for layer in quantized if ".experts." not in layer)
        spec = replace(spec, quantization=replace(spec.quantization, stored_layers=layers))
    return spec


def has_mtp_head(stored_names: list[str], config: dict[str, Any]) -> bool:
    """Fine-tunes that transformers saved lose the head, but not its key in the config, so the weights decide."""
    if not stored_names:  # `plan` may have only the config
        return (config.get("text_config") or config).get("mtp_num_hidden_layers") == 1
    return {name.split(".")[2] for name in stored_names if name.startswith(f"{MTP}.layers.")} == {"0"}


def tensor_names(path: Path) -> list[str]:
    try:
        if path.suffix != ".safetensors":
            return _pickled_texts(path)
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError, ValueError, zipfile.BadZipFile) as error:
        raise SetupError(f"{path} is cut off or is not a file of tensors: {error}") from None


def _pickled_texts(path: Path) -> list[str]:
    """Returns a pickle's strings, which include the tensor names. It is only scanned, so none of its code runs."""
    with ExitStack() as stack:
        if zipfile.is_zipfile(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            file, pickles = stack.enter_context(archive.open(name)), 1
        else:
            file, pickles = stack.enter_context(path.open("rb")), 4  # the first three describe the format
        return [value for _ in range(pickles) for _, value, _ in pickletools.genops(file) if isinstance(value, str)]
