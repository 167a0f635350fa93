"""A Python that can import only torch, triton, transformers, Pillow and what those require."""

import sys
from importlib.metadata import distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_ROOTS = ("torch", "triton", "transformers", "pillow")


def write_bare_python(folder):
    """Returns the path of its executable. Its packages are links to this environment's, so nothing else exists."""
    packages = folder / "packages"
    packages.mkdir()
    for name in _required():
        found = distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{packages}" exec "{Path(sys.executable).resolve()}" -S "$@"\n')
    python.chmod(0o755)
    return python


def _required():
    installed = {canonicalize_name(found.name) for found in distributions()}
    names, unread = set(), list(_ROOTS)
    while unread:
        if (name := canonicalize_name(unread.pop())) in installed - names:
            names.add(name)
            needs = map(Requirement, distribution(name).requires or ())
            unread += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return names
