"""Telling a local checkpoint from another that was later saved in the same folder. One on the Hub has its commit."""

import hashlib
from pathlib import Path

from engine.checkpoint.files import parse_adapters
from engine.config import EngineConfig

_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja")
# Training changes whole matrices, so evenly spaced samples find it without reading every byte of the weights.
_SAMPLES, _SAMPLE_BYTES = 1024, 1024


def fingerprint(config: EngineConfig) -> str:
    digest = hashlib.sha256()
    for checkpoint in (config.checkpoint, *parse_adapters(config.lora_adapters).values()):
        for path in sorted(Path(checkpoint.model_id).glob("*")):
            if path.suffix in _SUFFIXES and path.is_file():
                size = path.stat().st_size
                digest.update(f"{path.name!a} {size}".encode())
                with path.open("rb", buffering=0) as file:
                    for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                        file.seek(offset)
                        digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
