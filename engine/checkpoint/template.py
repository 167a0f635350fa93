"""Which of a checkpoint's chat templates is the one to use."""

from pathlib import Path
from typing import Any

from engine.checkpoint.files import read_json
from engine.errors import SetupError

# The order of transformers' processor, and then of its tokenizer. Some tokenizers keep a text-only template.
_FILES = ("processor_config.json", "chat_template.json", "chat_template.jinja", "tokenizer_config.json")


def read_template(folder: Path) -> str | None:
    for path in (folder / name for name in _FILES):
        given = _text(path) if path.suffix == ".jinja" else read_json(path, required=False).get("chat_template")
        if given:
            return _default(given, path.name)
    return None


def _text(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read as text: {error}") from None


def _default(given: Any, file: str) -> str:
    """A file may hold several templates by name, as a list or as an object."""
    if isinstance(given, list):
        given = {entry.get("name"): entry.get("template") for entry in given if isinstance(entry, dict)}
    if not isinstance(template := given.get("default") if isinstance(given, dict) else given, str):
        raise SetupError(f"In {file}, chat_template must be a template, or several of which one is named default.")
    return template
