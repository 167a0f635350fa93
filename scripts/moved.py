"""Keeping a module's old import path alive after it has moved, for `import` and for `python -m` alike."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any


def keep_old_paths(moves: Mapping[str, str]) -> None:
    """`moves` gives the new path for each old one. A package's entry also covers the modules inside it."""
    sys.meta_path.insert(0, _Finder(moves))


class _Finder:
    def __init__(self, moves: Mapping[str, str]) -> None:
        self._moves = moves

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for old, new in self._moves.items():
            if f"{name}.".startswith(f"{old}."):
                return ModuleSpec(name, _Alias(new + name.removeprefix(old)))  # type: ignore[arg-type]
        return None


class _Alias:
    def __init__(self, new: str) -> None:
        self._new = new

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._new)  # the same object, so that its classes are the same

    def get_code(self, name: str) -> CodeType:
        return compile(f"import runpy; runpy.run_module({self._new!r}, None, '__main__', True)", name, "exec")
