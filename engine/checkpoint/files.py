"""The files of a checkpoint, whether in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from engine.checkpoint.hub.retries import HubError
from engine.checkpoint.hub.snapshot import Snapshot, resolve
from engine.checkpoint.names import tensor_names
from engine.errors import SetupError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ALWAYS_READ = (
    *("config.json", "generation_config.json", "processor_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "adapter_config.json"),
)
_METADATA = [
    *_ALWAYS_READ,
    *("preprocessor_config.json", "video_preprocessor_config.json", "chat_template.json", "chat_template.jinja"),
    *("vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *(f"{single}.index.json" for single in _WEIGHTS),
]


@dataclass(frozen=True)
class Checkpoint:
    """A folder or a Hub id. Give other processes the `pinned` one, or they may each find another commit."""

    model_id: str
    revision: str | None = None

    def pinned(self) -> "Checkpoint":
        """Returns it with the commit that its revision stands for now. A folder or a commit stays as it is."""
        if self._is_folder():
            return self
        return replace(self, revision=resolve(self.model_id, self.revision))

    def metadata_folder(self) -> Path:
        """A folder that holds the config and the tokenizer. Downloads no weights."""
        if not (snapshot := self._snapshot()):
            return Path(self.model_id)
        if snapshot.missing(_metadata_in_use(snapshot)):
            snapshot.fetch(_METADATA)
        return snapshot.folder

    def weight_files(self) -> list[Path]:
        """Every file of the model's weights, downloaded if need be, and preferred as transformers prefers them."""
        for single, index in self._layouts():
            if whole := self.first_file([single]):  # an index may be left over from another layout
                return [whole]
            if names := sorted(set(self._weight_map(index).values())):
                folder = self._fetch(names)
                if missing := next((name for name in names if not (folder / name).is_file()), None):
                    raise SetupError(f"{self.model_id} has no {missing}.")
                return [folder / name for name in names]
        raise SetupError(f"{self.model_id} has no {' or '.join(s for s, _ in self._layouts())}, whole or in parts.")

    def tensor_names(self) -> list[str]:
        """Returns the stored names, or [] if unknown. It reads only an index or a header, and downloads no weights."""
        folder, snapshot = self.metadata_folder(), self._snapshot()
        try:
            for single, index in self._layouts():
                if (folder / single).is_file():
                    return tensor_names(folder / single)
                if snapshot and single in snapshot.files():
                    return snapshot.tensor_names(single) if single.endswith(".safetensors") else []
                if weight_map := self._weight_map(index):
                    return list(weight_map)
        except HubError:
            raise
        except SetupError:  # loading the weights reports a damaged file, and planning needs none
            pass
        return []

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
        return read_json(self._fetch([index]) / index, required=False).get("weight_map", {})

    def first_file(self, names: Sequence[str]) -> Path | None:
        """Returns the first of these files that exists, without downloading the later ones."""
        return next((path for name in names if (path := self._fetch([name]) / name).is_file()), None)

    def _fetch(self, names: list[str]) -> Path:
        if not (snapshot := self._snapshot()):
            return Path(self.model_id)
        snapshot.fetch(names)
        return snapshot.folder

    def _snapshot(self) -> Snapshot | None:
        return None if self._is_folder() else Snapshot(self.model_id, str(_pinned_once(self).revision))

    def _is_folder(self) -> bool:
        if Path(self.model_id).is_dir():
            return True
        if self.model_id.startswith(("/", ".")) or Path(self.model_id).exists():
            raise SetupError(f"{self.model_id} is not a folder. Give a checkpoint's folder, or its Hub id.")
        return False


# The files of a checkpoint that nobody pinned must still all come from one commit.
_pinned_once = cache(Checkpoint.pinned)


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


def pin_adapters(given: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the same adapters under the same names, with each one from the Hub at a commit."""
    entries = []
    for entry, (name, place) in zip(given, parse_adapters(given).items(), strict=True):
        pinned = place.pinned()
        entries.append(entry if pinned == place else f"{name}={pinned.model_id}@{pinned.revision}")
    return tuple(entries)


def _metadata_in_use(snapshot: Snapshot) -> list[str]:
    """The files that would be read, given those that are cached. Another program may have left out the others."""
    folder = snapshot.folder
    if (folder / "adapter_config.json").exists() and "config.json" not in snapshot.files():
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


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a byte-order mark is understood
    except FileNotFoundError:
        if required:
            raise SetupError(f"{path.parent} has no {path.name}.") from None
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content
