"""Pictures and conversations to test with."""

import base64
import io
import random

import numpy as np
import PIL.Image


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def png(width, height, seed=0):
    return saved(noise(width, height, seed))


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def as_openai(chat):
    def part(p):
        return {"type": "text", "text": p} if isinstance(p, str) else image_part(data_url(p))

    return [
        m | {"content": m["content"] if isinstance(m["content"], str) else list(map(part, m["content"]))} for m in chat
    ]


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


A, B, SAME_SIZE_AS_A = png(170, 110, seed=1), png(60, 200, seed=2), png(170, 110, seed=3)

CHATS = {
    "text": [{"role": "user", "content": "Tell me about Zürich, 東京 and 🙂."}],
    "one image": user(A, "What is this?"),
    "several images": user("First", A, B, "and again", A, SAME_SIZE_AS_A),
    "multi-turn": [
        {"role": "system", "content": "Be brief."},
        *user(B, "Where is the button?"),
        {"role": "assistant", "content": "<|box_start|>(1,2),(3,4)<|box_end|>"},
        *user("And here?", A),
    ],
}


def mixed_chats(count, seed=0):
    rng = random.Random(seed)

    def part():
        if rng.random() < 0.5:
            return "".join(rng.choices("abc !?é東", k=rng.randint(1, 60)))
        return rng.choice([A, B, png(rng.randint(20, 200), rng.randint(20, 200), rng.randrange(1000))])

    return [user(*(part() for _ in range(rng.randint(1, 4)))) for _ in range(count)]
