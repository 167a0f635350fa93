"""From a `Chat` to a `Request`. Its tokens, image spans and positions are computed here, once."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.media.base import Media
from engine.prompt.bad_words import bad_word_ids, require_a_first_token
from engine.prompt.branches import branch_points
from engine.prompt.chat import Chat
from engine.prompt.encoding import PromptEncoder, Tokenized
from engine.prompt.grammar.answer import compile_grammars
from engine.prompt.grammar.formats import SchemaLimits
from engine.prompt.grammar.value_types import argument_types
from engine.prompt.options import Options
from engine.prompt.positions import mrope_positions, span_times, text_positions
from engine.prompt.render import Placeholder, render
from engine.prompt.template import ChatTemplate
from engine.prompt.thinking import ends_inside_a_thought, thinking_budget, with_thinking_if_budgeted
from engine.tags import THINKING_BEGINS, THINKING_ENDS
from engine.tokenizer import Tokenizer
from engine.types import Image, IntArray, Limits, OutputShape, Request, Sampling, Span, StoredAdapter

_NO_POSITIONS = np.empty((0, 3), np.int32)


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


def with_adapter(request: Request, stored: StoredAdapter | None) -> Request:
    """Call it before `Prompt.finish`, which puts the adapter into the keys of the images."""
    return replace(request, adapter=stored.key, stored_adapter=stored) if stored else request


class RequestBuilder:
    """`build` takes all the steps at once. The ingress takes them one by one, each on threads of its own."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, schema_limits: SchemaLimits | None = None) -> None:
        self._spec, self._tokenizer, self._template = spec, tokenizer, ChatTemplate(tokenizer)
        self._schema_limits = schema_limits or SchemaLimits()
        self._encoder = PromptEncoder(spec, tokenizer)
        self._turn_id = tokenizer.backend.token_to_id("<|im_start|>")

    def build(self, chat: Chat, options: Options, limits: Limits) -> Request:
        prompt = self.constrain(self.prompt(chat, options, limits), chat)
        return prompt.finish({item: item.decode() for item in prompt.distinct_media})

    def prompt(self, chat: Chat, options: Options, limits: Limits) -> Prompt:
        options.check(self._spec, chat.needs_grammar)
        chat = with_thinking_if_budgeted(chat, options.thinking_token_budget)
        text, media = render(chat, self._template, self._spec.vision.timestamps)
        ids, repeats, media = self._encoder.tokens(chat, text, media, limits)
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
        starts = (repeats.cumsum() - repeats)[self._encoder.pads(ids)].tolist()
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
        return self._encoder.with_offsets(chat, *render(chat, self._template, self._spec.vision.timestamps), limit)
