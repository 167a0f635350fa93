"""From a conversation to a `Request`: its tokens, image spans and positions, computed once."""

import re
import uuid
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.inputs.images import ImageFile
from engine.inputs.options import Options
from engine.inputs.tokenizer import Tokenizer
from engine.types import Image, IntArray, Limits, Request, Span

# Just inside a media marker that a user typed. Qwen's tokenizer splits ordinary text at this point anyway, so
# tokenizing the two sides apart gives the marker's tokens as plain text.
_INSIDE_MARKER = re.compile(r"(?<=<\|)(?=(?:image_pad|video_pad|vision_start|vision_end|vision_pad)\|>)")
_CUT = f"\0{uuid.uuid4().hex}\0"
_COUNTING_SLICE = 2**16  # characters


class Message(NamedTuple):
    role: str
    parts: Sequence[str | ImageFile]


class RequestBuilder:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        self._spec, self._tokenizer = spec, tokenizer

    def build(self, messages: list[Message], options: Options, limits: Limits) -> Request:
        """Every limit is checked before an image is decoded. A file that appears twice is decoded once."""
        options.check(self._spec)
        files = [part for message in messages for part in message.parts if isinstance(part, ImageFile)]
        token_ids = self._tokenize(self._tokenizer.render([_for_template(m) for m in messages]), limits)
        markers = np.flatnonzero(token_ids == self._spec.image_token_id)
        if len(markers) != len(files):
            raise RequestError(
                f"The messages hold {len(files)} image(s), but the model's chat template placed {len(markers)}.",
                "messages",
            )
        length = len(token_ids) + sum(file.num_tokens - 1 for file in files)
        sampling = options.resolve(self._spec, room=limits.max_total_tokens - length)
        limits.check(length, sampling.max_tokens)

        decoded = {file: file.decode() for file in dict.fromkeys(files)}
        token_ids, spans = _expand(token_ids, markers, [decoded[file] for file in files])
        return Request(uuid.uuid4().hex, token_ids, mrope_positions(len(token_ids), spans), spans, sampling)

    def _tokenize(self, text: str, limits: Limits) -> IntArray:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("A message holds half of a surrogate pair, which is not text.", "messages") from None
        if len(text) > 8 * limits.max_input_tokens + _COUNTING_SLICE:
            self._refuse_if_far_too_long(text.replace(_CUT, ""), limits.max_input_tokens)
        return np.array([token for piece in text.split(_CUT) for token in self._tokenizer.encode(piece)], np.int32)

    def _refuse_if_far_too_long(self, text: str, limit: int) -> None:
        """Counts slice by slice, so that megabytes of text are refused without tokenizing them all."""
        count = 0
        for start in range(0, len(text), _COUNTING_SLICE):
            count += len(self._tokenizer.encode(text[start : start + _COUNTING_SLICE]))
            if count > 2 * limit:  # far more than cutting at the slices' ends can add
                raise RequestError(f"The prompt has more than {limit} tokens (--max-input-tokens).", "messages")


def mrope_positions(length: int, spans: tuple[Span, ...]) -> IntArray:
    """[length, 3]. Text advances on all axes. An image's tokens share a time, and take their row and column."""
    positions = np.empty((length, 3), dtype=np.int32)
    index = position = 0
    for span in spans:
        positions[index : span.start] = np.arange(position, position + span.start - index)[:, None]
        position += span.start - index
        positions[span.start : span.end] = position + np.indices((1, *span.image.grid)).reshape(3, -1).T
        index, position = span.end, position + max(span.image.grid)
    positions[index:] = np.arange(position, position + length - index)[:, None]
    return positions


def _for_template(message: Message) -> dict[str, Any]:
    content: list[dict[str, str]] = []
    for is_text, parts in groupby(message.parts, key=lambda part: isinstance(part, str)):
        if is_text:  # joined first, since a marker can straddle two parts
            content.append({"type": "text", "text": _INSIDE_MARKER.sub(_CUT, "".join(map(str, parts)))})
        else:
            content += [{"type": "image"} for _ in parts]
    if all(part["type"] == "text" for part in content):
        return {"role": message.role, "content": "".join(part["text"] for part in content)}
    return {"role": message.role, "content": content}


def _expand(token_ids: IntArray, markers: np.ndarray, images: list[Image]) -> tuple[IntArray, tuple[Span, ...]]:
    """Repeat the template's one marker for each image until it fills the image's span."""
    repeats = np.ones(len(token_ids), dtype=int)
    repeats[markers] = [image.num_tokens for image in images]
    starts = (repeats.cumsum() - repeats)[markers].tolist()
    return token_ids.repeat(repeats), tuple(map(Span, starts, images))
