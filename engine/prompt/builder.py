"""From a `Chat` to a `Request`. Its tokens, image spans and positions are computed here, once."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.media.base import Media
from engine.prompt.bad_words import bad_word_ids, require_a_first_token
from engine.prompt.branches import branch_points
from engine.prompt.chat import Chat
from engine.prompt.grammar.answer import compile_grammars
from engine.prompt.grammar.formats import SchemaLimits
from engine.prompt.grammar.value_types import argument_types
from engine.prompt.options import Options
from engine.prompt.positions import mrope_positions, span_times, text_positions
from engine.prompt.render import CUT, Placeholder, render, timestamp
from engine.prompt.template import ChatTemplate
from engine.prompt.thinking import ends_inside_a_thought, thinking_budget, with_thinking_if_budgeted
from engine.tags import THINKING_BEGINS, THINKING_ENDS
from engine.tokenizer import Tokenizer
from engine.types import Image, IntArray, Limits, OutputShape, Request, Sampling, Span

_COUNTING_SLICE = 2**16  # characters
_TAIL_MARGIN = 1024  # tokens after a cut in the text, which may differ from those of the whole text
_NO_POSITIONS = np.empty((0, 3), np.int32)


class Tokenized(NamedTuple):
    text: str  # with one pad token for each image or video
    ids: list[int]  # with each pad token repeated to fill its span
    offsets: list[tuple[int, int]]  # each token's start and stop in `text`, in characters


class Prompt(NamedTuple):
    """A chat that is tokenized and within every limit, and whose media are yet to be decoded."""

    request: Request  # without its spans and positions
    placeholders: list[tuple[int, Placeholder]]  # each with its first token's index

    @property
    def media(self) -> list[Media]:
        return [each.item for i, (_, each) in enumerate(self.placeholders) if not (i and each.spans.start)]

    @property
    def distinct_media(self) -> list[Media]:
        return list(dict.fromkeys(self.media))

    def finish(self, decoded: Mapping[Media, list[Image]]) -> Request:
        request, times_of = self.request, {item: span_times(item) for item in decoded}
        spans, times, adapter = [], [], request.adapter
        for start, (item, indices) in self.placeholders:
            for i, index in enumerate(indices):
                image = decoded[item][index]
                if adapter or request.cache_salt:
                    image = replace(image, key=f"{image.key}:{adapter!r}:{request.cache_salt}", adapter=adapter)
                spans.append(Span(start + i * image.num_tokens, image))
                times.append(times_of[item][index])
        if len(request.positions):  # the model numbers its image tokens like text
            return replace(request, spans=tuple(spans))
        return replace(request, spans=tuple(spans), positions=mrope_positions(len(request.token_ids), spans, times))


class RequestBuilder:
    """`build` takes all the steps at once. The ingress takes them one by one, each on threads of its own."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, schema_limits: SchemaLimits | None = None) -> None:
        self._spec, self._tokenizer, self._template = spec, tokenizer, ChatTemplate(tokenizer)
        self._schema_limits = schema_limits or SchemaLimits()
        self._pad_ids = {"image": spec.image_token_id, "video": spec.video_token_id}
        self._turn_id = tokenizer.backend.token_to_id("<|im_start|>")
        self._end_id = tokenizer.backend.token_to_id("<|vision_end|>")

    def build(self, chat: Chat, options: Options, limits: Limits) -> Request:
        prompt = self.constrain(self.prompt(chat, options, limits), chat)
        return prompt.finish({item: item.decode() for item in prompt.distinct_media})

    def prompt(self, chat: Chat, options: Options, limits: Limits) -> Prompt:
        options.check(self._spec, chat.needs_grammar)
        chat = with_thinking_if_budgeted(chat, options.thinking_token_budget)
        text, media = render(chat, self._template, self._spec.vision.timestamps)
        ids, repeats, media = self._tokens(chat, text, media, limits)
        if not (length := int(repeats.sum())):
            cause = f" once it is truncated to {chat.truncate} tokens, as no image or video is cut" if text else ""
            raise RequestError(f"The prompt is empty{cause}.", "messages")
        sampling = options.resolve(self._spec, room=limits.max_total_tokens - length)
        limits.check(length, sampling.max_tokens)
        reasoning = chat.form == "generation" and text.endswith(THINKING_BEGINS) and options.grammar is None
        if reasoning or not (chat.form == "generation" or chat.has_fixed_form or options.grammar):
            sampling = self._with_budget(sampling, chat, options, ids)
        if options.bad_words:
            words = bad_word_ids(options.bad_words, self._tokenizer, self._spec.text.vocab_size)
            sampling = replace(sampling, bad_words=words)
        require_a_first_token(sampling)
        xml_tools = argument_types(chat.callable_tools.values()) if self._template.writes_xml_calls else None
        request = Request(
            uuid.uuid4().hex,
            ids.repeat(repeats),
            text_positions(length) if self._spec.pooling and self._spec.pooling.plain_positions else _NO_POSITIONS,
            (),
            sampling,
            adapter=options.adapter_id,
            cache_salt=options.hashed_salt,
            priority=options.priority or 0,
            output_shape=OutputShape(reasoning, bool(chat.callable_tools), chat.has_fixed_form, xml_tools),
        )
        starts = (repeats.cumsum() - repeats)[self._pads(ids)].tolist()
        placeholders = list(zip(starts, media, strict=True))
        points = branch_points(request.token_ids, placeholders, self._turn_id, chat.form == "generation")
        return Prompt(replace(request, branch_points=points), placeholders)

    def _with_budget(self, sampling: Sampling, chat: Chat, options: Options, ids: IntArray) -> Sampling:
        """A prompt that opens no new turn may leave a thought open too."""
        if (budget := thinking_budget(chat, options, self._template.has_efforts)) is None:
            return sampling
        if chat.form != "generation" and not ends_inside_a_thought(self._tokenizer.backend.decode(ids.tolist(), False)):
            return sampling
        return replace(sampling, thinking_budget=budget, thinking_end_ids=tuple(self._tokenizer.encode(THINKING_ENDS)))

    def constrain(self, prompt: Prompt, chat: Chat) -> Prompt:
        """Adds the grammar for the chat's format and tools, if it has any. That waits for another process."""
        if not chat.needs_grammar:
            return prompt
        request = prompt.request
        grammar, fallback = compile_grammars(chat, request.output_shape, self._tokenizer, self._schema_limits)
        sampling = replace(request.sampling, grammar=grammar, fallback_grammar=fallback)
        return prompt._replace(request=replace(request, sampling=sampling))

    def tokenize(self, chat: Chat, limit: int) -> Tokenized:
        """The whole prompt, whatever the chat's `truncate`."""
        text, media = render(chat, self._template, self._spec.vision.timestamps)
        name = "the most that are listed"
        self._refuse_if_far_too_long(text, limit, name, RequestError)
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        done = 0
        for piece in text.split(CUT):
            piece_ids, piece_offsets = self._tokenizer.encode_with_offsets(piece)
            ids += piece_ids
            offsets += [(done + start, done + stop) for start, stop in piece_offsets]
            done += len(piece)
        if chat.add_special_tokens:
            before, after = self._tokenizer.added_around
            ids, offsets = before + ids + after, [(0, 0)] * len(before) + offsets + [(done, done)] * len(after)
        repeats = self._repeats(np.array(ids, np.int32), media)
        if repeats.sum() > limit:
            raise RequestError(_too_long(limit, name), "messages")
        rows = np.arange(len(ids)).repeat(repeats).tolist()
        return Tokenized(text.replace(CUT, ""), [ids[row] for row in rows], [offsets[row] for row in rows])

    def _tokens(
        self, chat: Chat, text: str, media: list[Placeholder], limits: Limits
    ) -> tuple[IntArray, np.ndarray, list[Placeholder]]:
        """The prompt's tokens once it is truncated, how many each stands for, and the media that are left."""
        before, after = self._tokenizer.added_around if chat.add_special_tokens else ([], [])
        count = None if chat.truncate is None else chat.truncate - len(before) - len(after)
        if count is not None and chat.kept_ending is not None:
            ids = self._head(chat, text, media, count)
        elif chat.token_ids is not None:
            ids = self._checked(chat)[0 if count is None else max(0, len(chat.token_ids) - count) :]
        else:
            ids, media = self._tail(text, media, count, limits)
        ids = np.concatenate([before, ids, after]).astype(np.int32)
        return ids, self._repeats(ids, media), media

    def _tail(
        self, text: str, media: list[Placeholder], count: int | None, limits: Limits
    ) -> tuple[IntArray, list[Placeholder]]:
        """The last `count` tokens, or all. An image or video that would be cut is dropped."""
        if count is not None and count <= limits.max_input_tokens:
            ids, whole = self._encode_part(text, count, lambda size: text[-size:])
        else:
            self._refuse_if_far_too_long(text, limits.max_input_tokens, "--max-input-tokens", limits.overflow)
            ids, whole = self._encode(text), True
        if count is None:
            return ids, media
        pads = self._pads(ids)
        if not whole:
            media = media[max(0, len(media) - len(pads)) :]
        first = self._past_a_cut_video(ids, media, self._first_kept(ids, self._repeats(ids, media), count))
        return ids[first:], media[np.count_nonzero(pads < first) :]

    def _head(self, chat: Chat, text: str, media: list[Placeholder], count: int) -> IntArray:
        """The first tokens and then those of the chat's `kept_ending`, `count` in all. It must hold all the media."""
        body, ending = text.removesuffix(chat.kept_ending or ""), self._encode(chat.kept_ending or "")
        ids = (
            self._encode_part(body, count, lambda size: body[:size])[0]
            if chat.token_ids is None
            else self._checked(chat)
        )
        room = count - len(ending) - sum(each.num_tokens - 1 for each in media)
        kept = ids[: max(0, room)]
        if room < 1 or len(self._pads(kept[:-1])) < len(media):
            raise RequestError(
                f"The prompt cannot be truncated to {chat.truncate} tokens, "
                "since its images, videos and closing tokens are never cut.",
                "truncate_prompt_tokens",
            )
        return np.concatenate([kept, ending])

    def _checked(self, chat: Chat) -> IntArray:
        token_ids, where, size = chat.token_ids or [], chat.messages[0].where, self._spec.text.vocab_size
        if (wrong := next((each for each in token_ids if not 0 <= each < size), None)) is not None:
            raise RequestError(f"{where} has the token id {wrong!s:.20}, but ids are from 0 to {size - 1}.", where)
        if len(self._pads(ids := np.array(token_ids, np.int32))):
            raise RequestError(f"{where} has the id of an image or video token, but ids cannot carry pictures.", where)
        return ids

    def _encode(self, text: str) -> IntArray:
        return np.array([token for piece in text.split(CUT) for token in self._tokenizer.encode(piece)], np.int32)

    def _encode_part(self, text: str, count: int, part: Callable[[int], str]) -> tuple[IntArray, bool]:
        """At least `count` tokens from one end, without tokenizing megabytes; and whether they are the whole text's."""
        size = 8 * max(0, count) + _COUNTING_SLICE
        while len(ids := self._encode(part(size))) < count + _TAIL_MARGIN and size < len(text):
            size *= 2
        return ids, size >= len(text)

    def _refuse_if_far_too_long(
        self, text: str, limit: int, name: str, error: Callable[[str, str], RequestError]
    ) -> None:
        """Counts slice by slice, so that megabytes of text are refused without tokenizing them all."""
        if len(text) <= 8 * limit + _COUNTING_SLICE:
            return
        text, count = text.replace(CUT, ""), 0
        for start in range(0, len(text), _COUNTING_SLICE):
            count += len(self._tokenizer.encode(text[start : start + _COUNTING_SLICE]))
            if count > 2 * limit:  # far more than cutting at the slices' ends can add
                raise error(_too_long(limit, name), "messages")

    def _pads(self, ids: IntArray) -> np.ndarray:
        return np.flatnonzero(np.isin(ids, list(self._pad_ids.values())))

    def _repeats(self, ids: IntArray, media: list[Placeholder]) -> np.ndarray:
        """How many tokens each of `ids` stands for: the template writes one pad token for a whole image or video."""
        pads = self._pads(ids)
        if ids[pads].tolist() != [self._pad_ids[each.item.kind] for each in media]:
            raise RequestError(
                f"The messages hold {len(media)} image(s) or video(s), but the model's chat template placed "
                f"{len(pads)}, or not of the same kinds.",
                "messages",
            )
        repeats = np.ones(len(ids), dtype=int)
        repeats[pads] = [each.num_tokens for each in media]
        return repeats

    def _past_a_cut_video(self, ids: IntArray, placeholders: list[Placeholder], first: int) -> int:
        """A video with timestamps has many placeholders, and is still dropped whole."""
        pads = self._pads(ids)
        index = int(np.count_nonzero(pads < first))
        if (
            not self._spec.vision.timestamps
            or index == len(placeholders)
            or (video := placeholders[index].item).kind != "video"
        ):
            return first
        span, opening = (
            placeholders[index].spans.start,
            len(self._tokenizer.encode(timestamp(video.span_seconds[0]))) + 1,
        )
        whole = not span and (not first or first <= pads[index] - opening)
        return first if whole else int(pads[index + video.num_spans - span - 1]) + 2

    def _first_kept(self, ids: IntArray, repeats: np.ndarray, count: int) -> int:
        """An image or video that does not fit, with the tokens on either side of it, is dropped whole."""
        first = int(np.count_nonzero(repeats[::-1].cumsum()[::-1] > count))
        if first:
            for cut_off in (self._pad_ids.values(), [self._end_id]):
                if first < len(ids) and ids[first] in cut_off:
                    first += 1
        return first


def _too_long(limit: int, name: str) -> str:
    return f"The prompt has more than {limit} tokens ({name})."
