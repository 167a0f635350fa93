"""From a conversation to a `Request`: its tokens, image spans and positions, computed once."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.media.base import Media
from engine.prompt.options import Options
from engine.prompt.positions import mrope_positions, span_times
from engine.prompt.template import THINKING_BEGINS, THINKING_ENDS, ChatTemplate
from engine.tokenizer import Tokenizer
from engine.types import Image, IntArray, Limits, Request, Sampling, Span

# generation: the chat template, ready for an answer. direct: the same, but a thinking model skips its reasoning.
# closed: without the answer's opening. continued: with the last turn left open. raw: no template, only the parts.
Form = Literal["generation", "direct", "closed", "continued", "raw"]

_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
# Just inside a media marker that a user typed. Qwen's tokenizer splits ordinary text at this point anyway, so
# tokenizing the two sides apart gives the marker's tokens as plain text.
_INSIDE_MARKER = re.compile(r"<\|(?=(?:image_pad|video_pad|vision_start|vision_end|vision_pad)\|>)")
_CUT = f"\0{uuid.uuid4().hex}\0"
_COUNTING_SLICE = 2**16  # characters
_TAIL_MARGIN = 1024  # tokens after a cut in the text, which may differ from those of the whole text


class Message(NamedTuple):
    role: str
    parts: Sequence[str | Media]
    reasoning: str | None = None  # what the assistant thought before this turn
    where: str = "messages"  # its place in the request, by which errors name it


class Tokenized(NamedTuple):
    text: str  # with one marker for each image or video
    ids: list[int]  # with each marker repeated to fill its span
    offsets: list[tuple[int, int]]  # each token's start and stop in `text`, in characters


class _Slot(NamedTuple):
    """What one marker in the text stands for: an image, a video, or one span of a video that has timestamps."""

    item: Media
    spans: range

    @property
    def num_tokens(self) -> int:
        return len(self.spans) * self.item.num_tokens // self.item.num_spans


class Draft(NamedTuple):
    """A request that is within every limit, and whose media are yet to be decoded."""

    token_ids: IntArray
    slots: list[tuple[int, _Slot]]  # each with its first token's index
    sampling: Sampling
    adapter: str | None
    thinking: bool  # whether the template has opened the model's reasoning
    cache_salt: str | None = None
    priority: int = 0

    @property
    def media(self) -> list[Media]:
        return [slot.item for i, (_, slot) in enumerate(self.slots) if not (i and slot.spans.start)]

    @property
    def distinct_media(self) -> list[Media]:
        return list(dict.fromkeys(self.media))

    def finish(self, decoded: Mapping[Media, list[Image]]) -> Request:
        times_of = {item: span_times(item) for item in decoded}
        spans, times = [], []
        for start, (item, indices) in self.slots:
            for i, index in enumerate(indices):
                image = decoded[item][index]
                if self.adapter or self.cache_salt:
                    image = replace(image, key=f"{image.key}:{self.adapter!r}:{self.cache_salt}", adapter=self.adapter)
                spans.append(Span(start + i * image.num_tokens, image))
                times.append(times_of[item][index])
        positions = mrope_positions(len(self.token_ids), spans, times)
        request = Request(uuid.uuid4().hex, self.token_ids, positions, tuple(spans), self.sampling)
        return replace(request, adapter=self.adapter, cache_salt=self.cache_salt, priority=self.priority)


class RequestBuilder:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        self._spec, self._tokenizer, self._template = spec, tokenizer, ChatTemplate(tokenizer)
        self._marker_ids = {"image": spec.image_token_id, "video": spec.video_token_id}
        self._end_id = tokenizer.backend.token_to_id("<|vision_end|>")

    def build(self, messages: list[Message], options: Options, limits: Limits) -> Request:
        draft = self.draft(messages, options, limits)
        return draft.finish({item: item.decode() for item in draft.distinct_media})

    def draft(
        self,
        messages: list[Message],
        options: Options,
        limits: Limits,
        form: Form = "generation",
        truncate: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Draft:
        """`truncate` keeps only the last so many tokens. `variables` are for the chat template."""
        options.check(self._spec)
        text, media = self._render(messages, form, variables or {})
        if truncate is not None and truncate <= limits.max_input_tokens:
            ids, whole = self._encode_tail(text, truncate)
        else:
            self._refuse_if_far_too_long(text, limits.max_input_tokens, "--max-input-tokens", limits.overflow)
            ids, whole = self._encode(text), True
        markers = self._markers(ids)
        if not whole:
            media = media[max(0, len(media) - len(markers)) :]
        repeats = self._repeats(ids, media)
        if truncate is not None:
            first = self._past_a_cut_video(ids, media, self._first_kept(ids, repeats, truncate))
            ids, repeats, media = ids[first:], repeats[first:], media[np.count_nonzero(markers < first) :]
        if not (length := int(repeats.sum())):
            cause = f" once it is truncated to {truncate} tokens, as no image or video is cut" if text else ""
            raise RequestError(f"The prompt is empty{cause}.", "messages")
        sampling = options.resolve(self._spec, room=limits.max_total_tokens - length)
        limits.check(length, sampling.max_tokens)
        starts = (repeats.cumsum() - repeats)[self._markers(ids)].tolist()
        thinking = form == "generation" and text.endswith(THINKING_BEGINS)
        slots, salt = list(zip(starts, media, strict=True)), options.hashed_salt
        return Draft(ids.repeat(repeats), slots, sampling, options.adapter_id, thinking, salt, options.priority or 0)

    def tokenize(
        self, messages: list[Message], form: Form, limit: int, variables: Mapping[str, Any] | None = None
    ) -> Tokenized:
        text, media = self._render(messages, form, variables or {})
        name = "the most that are listed"
        self._refuse_if_far_too_long(text, limit, name, RequestError)
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        done = 0
        for piece in text.split(_CUT):
            piece_ids, piece_offsets = self._tokenizer.encode_with_offsets(piece)
            ids += piece_ids
            offsets += [(done + start, done + stop) for start, stop in piece_offsets]
            done += len(piece)
        repeats = self._repeats(np.array(ids, np.int32), media)
        if repeats.sum() > limit:
            raise RequestError(_too_long(limit, name), "messages")
        rows = np.arange(len(ids)).repeat(repeats).tolist()
        return Tokenized(text.replace(_CUT, ""), [ids[row] for row in rows], [offsets[row] for row in rows])

    def _render(self, messages: list[Message], form: Form, variables: Mapping[str, Any]) -> tuple[str, list[_Slot]]:
        if form == "raw":
            text = "".join(
                part.get("text", f"<|vision_start|><|{part['type']}_pad|><|vision_end|>")
                for part in _content([part for message in messages for part in message.parts])
            )
        else:
            chat = [_for_template(message) for message in messages]
            if form == "continued" and not isinstance(last := chat[-1]["content"], str) and "text" not in last[-1]:
                last.append({"type": "text", "text": ""})  # transformers drops whatever follows the last text
            if form == "direct":
                variables = {**variables, "enable_thinking": False}
            places = [message.where for message in messages]
            text = self._template.render(chat, places, form in ("generation", "direct"), form == "continued", variables)
            if form == "direct" and text.endswith(THINKING_BEGINS):
                text += f"\n{THINKING_ENDS}\n\n"
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("A message holds half of a surrogate pair, which is not text.", "messages") from None
        media = [part for message in messages for part in message.parts if isinstance(part, Media)]
        if self._spec.vision.timestamps:
            return _with_timestamps(text, media)
        return text, [_Slot(item, range(item.num_spans)) for item in media]

    def _encode(self, text: str) -> IntArray:
        return np.array([token for piece in text.split(_CUT) for token in self._tokenizer.encode(piece)], np.int32)

    def _encode_tail(self, text: str, count: int) -> tuple[IntArray, bool]:
        """At least the last `count` tokens, without tokenizing megabytes; and whether they are the whole text's."""
        size = 8 * count + _COUNTING_SLICE
        while len(ids := self._encode(text[-size:])) < count + _TAIL_MARGIN and size < len(text):
            size *= 2
        return ids, size >= len(text)

    def _refuse_if_far_too_long(
        self, text: str, limit: int, name: str, error: Callable[[str, str], RequestError]
    ) -> None:
        """Counts slice by slice, so that megabytes of text are refused without tokenizing them all."""
        if len(text) <= 8 * limit + _COUNTING_SLICE:
            return
        text, count = text.replace(_CUT, ""), 0
        for start in range(0, len(text), _COUNTING_SLICE):
            count += len(self._tokenizer.encode(text[start : start + _COUNTING_SLICE]))
            if count > 2 * limit:  # far more than cutting at the slices' ends can add
                raise error(_too_long(limit, name), "messages")

    def _markers(self, ids: IntArray) -> np.ndarray:
        return np.flatnonzero(np.isin(ids, list(self._marker_ids.values())))

    def _repeats(self, ids: IntArray, media: list[_Slot]) -> np.ndarray:
        """How many tokens each of `ids` stands for: the template writes one marker for a whole image or video."""
        markers = self._markers(ids)
        if ids[markers].tolist() != [self._marker_ids[slot.item.kind] for slot in media]:
            raise RequestError(
                f"The messages hold {len(media)} image(s) or video(s), but the model's chat template placed "
                f"{len(markers)}, or not of the same kinds.",
                "messages",
            )
        repeats = np.ones(len(ids), dtype=int)
        repeats[markers] = [slot.num_tokens for slot in media]
        return repeats

    def _past_a_cut_video(self, ids: IntArray, slots: list[_Slot], first: int) -> int:
        """A video with timestamps has many markers, and is still dropped whole."""
        markers = self._markers(ids)
        index = int(np.count_nonzero(markers < first))
        if not self._spec.vision.timestamps or index == len(slots) or (video := slots[index].item).kind != "video":
            return first
        span, opening = slots[index].spans.start, len(self._tokenizer.encode(_timestamp(video.span_seconds[0]))) + 1
        whole = not span and (not first or first <= markers[index] - opening)
        return first if whole else int(markers[index + video.num_spans - span - 1]) + 2

    def _first_kept(self, ids: IntArray, repeats: np.ndarray, count: int) -> int:
        """An image or video that does not fit, with the tokens on either side of it, is dropped whole."""
        first = int(np.count_nonzero(repeats[::-1].cumsum()[::-1] > count))
        if first:
            for cut_off in (self._marker_ids.values(), [self._end_id]):
                if first < len(ids) and ids[first] in cut_off:
                    first += 1
        return first


def _with_timestamps(text: str, media: list[Media]) -> tuple[str, list[_Slot]]:
    """Each span of a video gets its time and a marker of its own."""
    videos = (item for item in media if item.kind == "video")

    def written(marker: re.Match[str]) -> str:
        video = next(videos, None)
        return "".join(_timestamp(seconds) + _VIDEO for seconds in video.span_seconds) if video else marker[0]

    slots = [_Slot(item, range(i, i + 1)) for item in media for i in range(item.num_spans)]
    return re.sub(re.escape(_VIDEO), written, text), slots


def _timestamp(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>"


def _too_long(limit: int, name: str) -> str:
    return f"The prompt has more than {limit} tokens ({name})."


def _as_plain_text(text: str) -> str:
    return _INSIDE_MARKER.sub(f"<|{_CUT}", text)


def _content(parts: Sequence[str | Media]) -> list[dict[str, str]]:
    content: list[dict[str, str]] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        if is_text:  # joined first, since a marker can straddle two parts
            content.append({"type": "text", "text": _as_plain_text("".join(map(str, run)))})
        else:
            content += [{"type": part.kind} for part in run if isinstance(part, Media)]
    return content


def _for_template(message: Message) -> dict[str, Any]:
    content = _content(message.parts)
    turn: dict[str, Any] = {"role": message.role, "content": content}
    if all(part["type"] == "text" for part in content):
        turn["content"] = "".join(part["text"] for part in content)
    if message.reasoning:
        turn["reasoning_content"] = _as_plain_text(message.reasoning)
    return turn
