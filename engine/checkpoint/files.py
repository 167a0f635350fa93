"""The files of a checkpoint, whether in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from engine.checkpoint.progress import DownloadProgress
from engine.errors import SetupError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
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
        """Every file of the model's weights, downloaded if need be, and preferred as transformers prefers them."""
        for single in _WEIGHTS:
            index = read_json(self.metadata_folder() / f"{single}.index.json", required=False)
            names = sorted(set(index.get("weight_map", {}).values()))
            folder = self._fetch([*names, single])
            if (folder / single).is_file():  # an index may be left over from another layout
                return [folder / single]
            if names:
                if missing := next((name for name in names if not (folder / name).is_file()), None):
                    raise SetupError(f"{self.model_id} has no {missing}.")
                return [folder / name for name in names]
        raise SetupError(f"{self.model_id} has no {' or '.join(_WEIGHTS)}, whole or in parts.")

    def first_file(self, names: Sequence[str]) -> Path | None:
        """Downloads no other."""
        return next((path for name in names if (path := self._fetch([name]) / name).is_file()), None)

    def _fetch(self, patterns: list[str]) -> Path:
        if Path(self.model_id).is_dir():
            return Path(self.model_id)
        if self.model_id.startswith(("/", ".")) or Path(self.model_id).exists():
            raise SetupError(f"{self.model_id} is not a folder. Give a checkpoint's folder, or its Hub id.")
        try:
            return _download(self.model_id, self.revision, tuple(patterns))
        except GatedRepoError:
            problem = "is gated: accept its terms on its Hub page, and set HF_TOKEN"
            raise SetupError(f"{self.model_id} {problem}.") from None
        except RepositoryNotFoundError:
            problem = "is not a folder, nor on the Hub: check the spelling, or set HF_TOKEN if it is private"
            raise SetupError(f"{self.model_id} {problem}.") from None
        except RevisionNotFoundError:
            raise SetupError(f"{self.model_id} has no revision {self.revision} on the Hub.") from None
        except Exception as error:  # the Hub's client raises its own errors, its HTTP library's, and OSError
            cause = " ".join(str(error.__cause__ or error).split())
            raise SetupError(
                f"{self.model_id} is not a folder, and fetching it from the Hugging Face Hub failed: {cause}"
            ) from error


def parse_adapters(given: tuple[str, ...]) -> dict[str, Checkpoint]:
    """Each is NAME=PLACE, or a PLACE that is its own name: a folder, or a Hub id with an optional @REVISION."""
    places: dict[str, Checkpoint] = {}
    for entry in given:
        name, named, place = (text.strip() for text in entry.partition("="))
        place = place if named else name
        hub_id, _, revision = (place, "", "") if place.startswith(("/", ".")) else place.partition("@")
        name = name if named else hub_id
        if not name or not hub_id or name in places:
            raise SetupError(f"--lora-adapters has {entry!r}, but each must be NAME=PATH, with a name of its own.")
        places[name] = Checkpoint(hub_id, revision or None)
    return places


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
