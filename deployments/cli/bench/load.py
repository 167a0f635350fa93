"""Seeded prompts. No two share a picture or their first tokens, so that no server can answer from a cache."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

_TEXT = "the of and to in is that for with as on by at from light river stone table green window seven quickly"


@dataclass(frozen=True)
class BenchPrompt:
    system: str
    text: str
    jpeg: bytes | None

    def chat(self) -> list[dict[str, Any]]:
        """Returns the messages as `engine.local.Engine` takes them."""
        return self._turns([self.jpeg, self.text] if self.jpeg else self.text)

    def messages(self) -> list[dict[str, Any]]:
        """Returns the messages as OpenAI's API takes them."""
        return self._turns([image_part(self.jpeg), {"type": "text", "text": self.text}] if self.jpeg else self.text)

    def _turns(self, content: object) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": content}]


def make_prompts(
    count: int, words: int, image_size: tuple[int, int] | None, rng: np.random.Generator
) -> list[BenchPrompt]:
    """Each system message is a random number, because a template's default would nearly fill a cacheable page."""
    return [
        BenchPrompt(
            system=f"{rng.integers(10**9):09}",
            text=" ".join(rng.choice(_TEXT.split(), words)),
            jpeg=make_jpeg(image_size, rng) if image_size else None,
        )
        for _ in range(count)
    ]


def picture_url(width: int, height: int, seed: int) -> str:
    return data_url(make_jpeg((width, height), np.random.default_rng(seed)))


def data_url(file: bytes, media_type: str = "image/jpeg") -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def image_part(file: bytes, media_type: str = "image/jpeg") -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(file, media_type)}}


def make_jpeg(size: tuple[int, int], rng: np.random.Generator) -> bytes:
    """Draws smooth blots of colour, which compress about as well as a photograph."""
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (24, 24, 3), dtype=np.uint8))
    file = io.BytesIO()
    coarse.resize(size, PIL.Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()
