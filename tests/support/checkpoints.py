"""Rewriting a checkpoint's files."""

import json
import shutil

from safetensors.torch import load_file, save_file

from engine.local import Engine, EngineConfig


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tensors_of(folder):
    return {k: v.clone() for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


def rewritten(source, out, tensors=None, **config):
    """A copy with these tensors in one file, and these changes to config.json."""
    shutil.copytree(source, out, ignore=None if tensors is None else shutil.ignore_patterns("model*"))
    if tensors:
        save_file({k: v.contiguous() for k, v in tensors.items()}, out / "model.safetensors", {"format": "pt"})
    edit_json(out / "config.json", **config)
    return out


def load(folder, **config):
    return Engine(EngineConfig(str(folder), **{"dtype": "float32"} | config))
