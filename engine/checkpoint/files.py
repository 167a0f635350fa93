"""The files of a checkpoint, whether in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from engine.checkpoint.names import tensor_names
from engine.checkpoint.progress import DownloadProgress
from engine.errors import SetupError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ALWAYS_READ = (
    *("config.json", "generation_config.json", "processor_config.json"),
    *("tokenizer_config.json", "tokenizer.json"),
)
_METADATA = [
    *_ALWAYS_READ,
    *("preprocessor_config.json", "video_preprocessor_config.json", "chat_template.json", "chat_template.jinja"),
    *("vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json", "adapter_config.json"),
    *(f"{single}.index.json" for single in _WEIGHTS),
]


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
        for single, index in self._layouts():
            names = sorted(set(self._weight_map(index).values()))
            if not (folder := self.metadata_folder()).joinpath(single).is_file():
                folder = self._fetch([*names, single])
            if (folder / single).is_file():  # an index may be left over from another layout
                return [folder / single]
            if names:
                if missing := next((name for name in names if not (folder / name).is_file()), None):
                    raise SetupError(f"{self.model_id} has no {missing}.")
                return [folder / name for name in names]
        raise SetupError(f"{self.model_id} has no {' or '.join(s for s, _ in self._layouts())}, whole or in parts.")

    def tensor_names(self) -> list[str]:
        """Returns the stored names, or [] if unknown. It reads only an index or a header, and downloads no weights."""
        folder = self.metadata_folder()
        with suppress(SetupError):  # loading the weights reports a damaged file, and planning needs none
            for single, index in self._layouts():
                if (folder / single).is_file():
                    return tensor_names(folder / single)
                if weight_map := self._weight_map(index):
                    return list(weight_map)
        return [] if Path(self.model_id).is_dir() else _names_on_the_hub(self.model_id, self.revision)

    def _layouts(self) -> list[tuple[str, str]]:
        """Returns the (single file, index) names of each possible layout. The config may name the one to use."""
        named = read_json(self.metadata_folder() / "config.json", required=False).get("transformers_weights")
        if named is None:
            return [(single, f"{single}.index.json") for single in _WEIGHTS]
        single = str(named).removesuffix(".index.json")
        if not single.endswith(".safetensors") or Path(single).is_absolute() or ".." in Path(single).parts:
            raise SetupError(
                f"In config.json, transformers_weights is {named!r}, but must name a safetensors file or index "
                "of the checkpoint."
            )
        return [(single, f"{single}.index.json")]

    def _weight_map(self, index: str) -> dict[str, str]:
        folder = self.metadata_folder() if index in _METADATA else self._fetch([index])
        return read_json(folder / index, required=False).get("weight_map", {})

    def first_file(self, names: Sequence[str]) -> Path | None:
        """Returns the first of these files that exists, without downloading the later ones."""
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
    download = partial(snapshot_download, model_id, revision=revision, tqdm_class=DownloadProgress)
    try:
        return Path(str(download(allow_patterns=list(patterns))))
    except OSError as error:
        # Offline, the Hub's client fails if the cache lacks any requested file, even one that another supersedes.
        cached = getattr(error, "snapshot_path", None)
        if not cached or list(patterns) != _METADATA:
            raise
        return Path(str(download(allow_patterns=_metadata_in_use(Path(cached)), local_files_only=True)))


def _metadata_in_use(folder: Path) -> list[str]:
    """The files that would be read, given those that `folder` has."""
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        return ["adapter_config.json"]
    processor, tokenizer = (
        read_json(folder / f"{of}_config.json", required=False) for of in ("processor", "tokenizer")
    )
    superseded = {
        ("preprocessor_config.json",): processor.get("image_processor"),
        ("video_preprocessor_config.json",): processor.get("video_processor"),
        ("chat_template.json",): processor.get("chat_template"),
        ("chat_template.jinja",): processor.get("chat_template") or (folder / "chat_template.json").exists(),
        ("vocab.json", "merges.txt"): (folder / "tokenizer.json").exists(),
        ("special_tokens_map.json", "added_tokens.json"): "added_tokens_decoder" in tokenizer,
    }
    return [*_ALWAYS_READ, *(name for names, by in superseded.items() if not by for name in names)]


@cache
def _names_on_the_hub(model_id: str, revision: str | None) -> list[str]:
    """A model in one file has no index, so the start of that file is fetched."""
    try:
        return list(parse_safetensors_file_metadata(model_id, _WEIGHTS[0], revision=revision).tensors)
    except Exception:  # there may be no such file, or no network; the config is then trusted
        return []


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
