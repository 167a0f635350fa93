"""The conversations that are checked, with seeded pictures."""

import io
import random

import numpy as np
import PIL.Image

from engine.local import Messages


def picture(width: int, height: int, seed: int) -> bytes:
    """Blocks of colour, so that every patch differs from its neighbours."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 10, width // 10, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()


def user(*parts: str | bytes) -> Messages:
    return [{"role": "user", "content": list(parts)}]


def digits(count: int) -> Messages:
    """Qwen's tokenizer makes a token of each digit."""
    return user("".join(random.Random(0).choices("0123456789", k=count)))


WIDE, TALL = picture(308, 168, seed=1), picture(112, 252, seed=2)

AGREEMENT: dict[str, list[Messages]] = {
    "Text": [
        user("Explain in a few sentences why the sky is blue."),
        user("Zähle bis zehn, dann übersetze es: 一二三"),
    ],
    "One image": [user(WIDE, "Describe this picture."), user("Which colours do you see?", TALL)],
    "Several images": [
        user(WIDE, TALL, "How do these two differ?"),
        [*user(TALL, "What is this?"), {"role": "assistant", "content": "A pattern."}, *user(WIDE, TALL, "And these?")],
    ],
}
ONE_IMAGE_TWICE = user(WIDE, WIDE, "Are these the same?")
EXCLAMATIONS = [user("!" * 40, WIDE, " !" * 20, TALL, "!"), user("! " * 30)]
BATCH = [user(f"Count down from {n}.") if n % 3 else user(TALL, f"Name {n} things.") for n in range(1, 9)]
