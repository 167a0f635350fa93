"""The kinds of value that settings take, and the ways in which people spell each."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, StringConstraints, TypeAdapter

_SIZE_WITH_UNIT = re.compile(r"\s*\d+(\.\d+)?\s*([kmgt]i?)?b\s*", re.IGNORECASE)


def is_word(value: Any, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def number_as_text(value: Any) -> Any:
    """Under `serve run`, Ray has already read the YAML, and has made a number of whatever looks like one."""
    return str(value) if type(value) in (int, float) else value


def as_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _as_names(value: Any) -> Any:
    """A name may hold spaces, but no comma."""
    items = [number_as_text(item) for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(item, str) for item in items):
        return items
    return list(dict.fromkeys(name.strip() for item in items for name in item.split(",") if name.strip()))


def _as_adapters(value: Any) -> Any:
    """A path may hold spaces. A folder is made absolute, as the model's is, under the name that it was given."""
    if isinstance(value, dict):
        value = [f"{name}={place}" for name, place in value.items()]
    if isinstance(value, str):
        value = [] if is_word(value, "none") else [entry for entry in value.split(",") if entry.strip()]
    if not isinstance(value, list | tuple) or not all(isinstance(entry, str) for entry in value):
        return value
    entries = []
    for entry in value:
        name, named, place = (text.strip() for text in entry.partition("="))
        path = os.path.expanduser(place if named else name)
        entries.append(f"{name}={os.path.abspath(path)}" if os.path.exists(path) else entry.strip())
    return entries


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML's `on` and `yes` would pass as 1
        raise ValueError("should be a number")
    return value


def _in_bytes(value: Any) -> Any:
    """Pydantic reads only as much of a size as it understands, so it would take "1,5 GiB" for one byte."""
    if isinstance(value, str) and _SIZE_WITH_UNIT.fullmatch(value):
        return int(TypeAdapter(ByteSize).validate_python(value))
    return value


def as_object(value: Any) -> dict[str, Any]:
    """A flag gives a JSON object as text, and YAML may give it as a mapping."""
    try:
        value = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError('should be a JSON object, such as {"key": 1}')
    return value


def _folder(path: str) -> str:
    if "://" in path:
        raise ValueError("should be a folder, not a URL")
    return path and absolute(path)  # an empty one is not the working one


def _template_text(value: str) -> str:
    """A file is read here, once, so that no other node needs it."""
    if os.path.isfile(path := os.path.expanduser(value)):
        try:
            value = Path(path).read_text("utf-8-sig")
        except (OSError, UnicodeError):
            raise ValueError("the file cannot be read as UTF-8 text") from None
    if "{{" not in value and "{%" not in value:
        raise ValueError("should be a Jinja template, or the path of a file that holds one")
    return value


def absolute(path: str) -> str:
    """Ray's processes may have another working directory and another HOME."""
    return os.path.abspath(os.path.expanduser(path))


Number = Annotated[float, BeforeValidator(_not_boolean)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1)]
CountOrZero = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0)]
Seconds = Annotated[Number, Field(ge=0)]
Bytes = Annotated[Count, BeforeValidator(_in_bytes)]
BytesOrZero = Annotated[CountOrZero, BeforeValidator(_in_bytes)]
Words = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]
Adapters = Annotated[tuple[str, ...], BeforeValidator(_as_adapters)]
JsonObject = Annotated[str, BeforeValidator(lambda value: json.dumps(as_object(value)))]
Template = Annotated[str, StringConstraints(strip_whitespace=False), AfterValidator(_template_text)]
Folder = Annotated[str, AfterValidator(_folder)]
