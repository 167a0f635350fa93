"""A prompt that gets no chat template, with each image written as `![](url)`. The notation is TGI's."""

from collections.abc import Mapping

from engine.errors import RequestError
from engine.media.base import Sizing
from engine.media.source import MediaSource
from engine.prompt.chat import Chat, Message, Part

_OPENING = "![]("


def raw_chats(texts: Mapping[str, str], max_images: int, sizing: Sizing | None = None) -> list[Chat]:
    """`texts` maps each place in the body to its text. They share the limit on images."""
    chats, images = [], 0
    for where, text in texts.items():
        parts: list[Part] = []
        done = 0
        # Not a regular expression, which would scan to the end again from each opening that is never closed.
        while (start := text.find(_OPENING, done)) >= 0 and (end := text.find(")", start)) >= 0:
            if (images := images + 1) > max_images:
                raise RequestError(f"The request has more images than the limit of {max_images} (--max-images).", where)
            url = text[start + len(_OPENING) : end].strip()
            parts += [
                text[done:start],
                MediaSource("image", (url,), f"{where} (character {start})", sizing or Sizing()),
            ]
            done = end + 1
        parts.append(text[done:])
        chats.append(Chat([Message("user", [part for part in parts if part])], form="raw"))
    return chats
