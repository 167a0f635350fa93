"""The files of a checkpoint, whether in a folder or on the Hugging Face Hub."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from engine.checkpoint.progress import DownloadProgress
from engine.errors import SetupError

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_METADATA = ["*.json", "*.jinja", "merges.txt"]


@dataclass(frozen=True)
class Checkpoint:
    """A folder or a Hub id. Each process resolves it for itself, since it may be on another node."""

    model_id: str
    revision: str | None = None

    def metadata_folder(self) -> Path:
        """A folder that holds the config and the tokenizer. Downloads no weights."""
        return self._fetch(_METADATA)

    def weight_files(self) -> list[Path]:
        """Every safetensors file of the model, downloaded if need be."""
        folder = self.metadata_folder()
        if (folder / _INDEX).exists():
            names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
        else:
            names = [_SINGLE]
        folder = self._fetch(names)
        for name in names:
            if not (folder / name).is_file():
                raise SetupError(f"{self.model_id} has no {name}. Only safetensors weights can be loaded.")
        return [folder / name for name in names]

    def _fetch(self, patterns: list[str]) -> Path:
        if Path(self.model_id).is_dir():
            return Path(self.model_id)
        if self.model_id.startswith(("/", ".")) or Path(self.model_id).exists():
            raise SetupError(f"{self.model_id} is not a folder. Give a checkpoint's folder, or its Hub id.")
        try:
            return _download(self.model_id, self.revision, tuple(patterns))
        except Exception as error:  # the Hub's client raises its own errors, its HTTP library's, and OSError
            cause = " ".join(str(error.__cause__ or error).split())
            raise SetupError(
                f"{self.model_id} is not a folder, and fetching it from the Hugging Face Hub failed: {cause}"
            ) from error


@cache  # each call asks the Hub, even for files that are already here
def _download(model_id: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    folder = snapshot_download(model_id, revision=revision, allow_patterns=list(patterns), tqdm_class=DownloadProgress)
    return Path(str(folder))


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a byte-order mark is understood
    except FileNotFoundError:
        if required:
            raise SetupError(f"{path.parent} has no {path.name}.") from None
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content
