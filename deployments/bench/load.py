"""Seeded prompts. No two share a picture or their first words, so that no server can answer from a cache."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

_TEXT = "the of and to in is that for with as on by at from light river stone table green window seven quickly"


@dataclass(frozen=True)
class Prompt:
    text: str
    jpeg: bytes | None

    def chat(self) -> list[dict[str, Any]]:
        """As `engine.local.Engine` takes it."""
        return [{"role": "user", "content": [self.jpeg, self.text] if self.jpeg else self.text}]

    def messages(self) -> list[dict[str, Any]]:
        """As OpenAI's API takes it."""
        if self.jpeg is None:
            return [{"role": "user", "content": self.text}]
        content = [
            {"type": "image_url", "image_url": {"url": _data_url(self.jpeg)}},
            {"type": "text", "text": self.text},
        ]
        return [{"role": "user", "content": content}]


def make_prompts(count: int, words: int, image_size: tuple[int, int] | None, rng: np.random.Generator) -> list[Prompt]:
    return [
        Prompt(" ".join(rng.choice(_TEXT.split(), words)), _jpeg(image_size, rng) if image_size else None)
        for _ in range(count)
    ]


def picture_url(width: int, height: int, seed: int) -> str:
    return _data_url(_jpeg((width, height), np.random.default_rng(seed)))


def _data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def _jpeg(size: tuple[int, int], rng: np.random.Generator) -> bytes:
    """Smooth blots of colour, which compress about as a photograph does."""
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (24, 24, 3), dtype=np.uint8))
    file = io.BytesIO()
    coarse.resize(size, PIL.Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()
