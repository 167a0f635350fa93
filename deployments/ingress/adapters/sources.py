"""Finds the files that a `lora_path` names. They may come only from --allowed-lora-path, or from the Hub."""

import os

from deployments.ingress.confined import LONGEST_PATH, open_inside, resolved_inside
from deployments.ingress.errors import ApiError
from deployments.settings import Settings
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.stored_adapters import AdapterFiles, hub_files
from engine.errors import RequestError

_HUB_PATIENCE_SECONDS = 60  # a caller is waiting, and can try again


def find_files(name: str, place: str, settings: Settings, spec: ModelSpec) -> AdapterFiles:
    """A relative path starts from the allowed folder. If nothing is there, it is a Hub id."""
    if not (0 < len(place) <= LONGEST_PATH and place.isprintable()):
        raise RequestError(f"lora_path must be 1 to {LONGEST_PATH} printable characters.", "lora_path")
    allowed, is_path = settings.allowed_lora_path, place.startswith(("/", ".", "~")) or ".." in place
    folder = os.path.join(allowed or "", os.path.expanduser(place))
    inside = allowed and resolved_inside(allowed, folder) is not None
    if allowed and inside and os.path.isdir(folder):
        return AdapterFiles(place, lambda file: open_inside(allowed, os.path.join(folder, file)))
    if not allowed and is_path:
        raise RequestError(
            "This server loads adapters only from the Hub, as it has no --allowed-lora-path.", "lora_path"
        )
    if allowed and not inside:  # whether or not it exists
        raise RequestError(f"{place} is not a folder under --allowed-lora-path.", "lora_path")
    if is_path:
        raise ApiError(404, f"There is no folder {place}.", "lora_path", "adapter_not_found")
    return hub_files(name, place, spec, settings.max_lora_rank, _HUB_PATIENCE_SECONDS)
