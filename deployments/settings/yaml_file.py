"""Parsing a YAML file of settings, with errors that give a place in it but none of its text, which may be a key."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError

from deployments.settings.redaction import name_only
from engine.errors import SetupError

_TAG = "tag:yaml.org,2002:"
_GUESSED_TAGS = {_TAG + kind for kind in ("int", "float", "bool", "timestamp", "value", "merge")}


def read_yaml(path: Path, text_keys: Collection[str]) -> Any:
    """The values of `text_keys` stay as they were typed, where YAML would make 83 of 0123 and 1.1 of 1.10."""
    try:
        loader = yaml.SafeLoader(path.read_bytes())  # from bytes, so that a byte-order mark is understood
        if (root := loader.get_single_node()) is None:
            return None
        for node in _nodes(root):
            if isinstance(node, yaml.MappingNode):
                _refuse_repeated_keys(node, path)
                for key, value in node.value:
                    if isinstance(key, yaml.ScalarNode) and key.value in text_keys:
                        _keep_as_text(value)
        return loader.construct_document(root)
    except OSError as error:
        problem = f"{error.strerror}."
    except ReaderError:
        problem = "It must be UTF-8 or UTF-16 text, without control characters."
    except yaml.MarkedYAMLError as error:
        marks = filter(None, [error.context_mark, error.problem_mark])
        places = dict.fromkeys(f"line {mark.line + 1}, column {mark.column + 1}" for mark in marks)
        problem = (
            f"The YAML is not valid at {' or at '.join(places)}. Indent with spaces, put a space after each key's "
            "colon, and put a value that has special characters in quotes."
        )
    except (ValueError, LookupError, AttributeError):  # PyYAML lets these through, with the value in them
        problem = "A value is not the number, date or boolean that YAML takes it for. Put it in quotes."
    raise SetupError(f"{path} cannot be read. {problem}")


def _nodes(root: yaml.Node) -> list[yaml.Node]:
    """Each value comes once, though aliases may lead to it many times."""
    found, seen = [root], {root}
    for node in found:
        if isinstance(node, yaml.CollectionNode):
            for child in (item[1] if isinstance(item, tuple) else item for item in node.value):
                if child not in seen:
                    seen.add(child)
                    found.append(child)
    return found


def _refuse_repeated_keys(mapping: yaml.MappingNode, path: Path) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
            line = key.start_mark.line + 1
            if key.value in lines:
                raise SetupError(
                    f"{path} gives the key {name_only(key.value)!r} twice, on lines {lines[key.value]} and {line}. "
                    "Remove one of them."
                )
            lines[key.value] = line


def _keep_as_text(value: yaml.Node) -> None:
    for node in _nodes(value):
        keys = [key for key, _ in node.value] if isinstance(node, yaml.MappingNode) else []
        for scalar in (node, *(key for key in keys if key.tag != _TAG + "merge")):
            if scalar.tag in _GUESSED_TAGS:
                scalar.tag = _TAG + "str"
