"""From a prompt to a `Request`: fetch, read headers, template, decode. Nothing slow runs on the event loop."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

from deployments.api.content import Prompt
from deployments.api.decoding import Decoder
from deployments.api.sources import Source, find_sources
from deployments.api.threads import aside_if_large
from deployments.api.wire import Json
from deployments.fetch import Fetcher, is_inline
from deployments.settings import Settings
from deployments.telemetry.record import Record
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.inputs.images import ImageFile
from engine.inputs.media import Media, MediaPolicy
from engine.inputs.options import Options
from engine.inputs.prompt import Message, RequestBuilder, Tokenized
from engine.inputs.tokenizer import Tokenizer
from engine.inputs.video import FrameList
from engine.inputs.video_file import VideoFile
from engine.types import Limits, Request

__all__ = ["Prepared", "Preparer", "Tokenized"]

_HEADER_THREADS = 4
_DOWNLOADING_REQUESTS = 64  # those that may hold downloaded files at once
_MARKUP_CHARACTERS = 64  # roughly what the template puts around a message or an image
_MIN_TOKENS_LISTED = 2**17  # a client may tokenize a prompt to learn by how much it is too long


class Prepared(NamedTuple):
    request: Request
    media: list[Json]  # the original and processed size of each image and video, in order
    thinking: bool = False  # whether the answer begins inside the model's reasoning


class Preparer:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, settings: Settings) -> None:
        self._spec, self._settings, self._builder = spec, settings, RequestBuilder(spec, tokenizer)
        # From the settings and not from the model's limits, so that a video's size never depends on free memory.
        context = settings.max_input_tokens or settings.max_total_tokens or spec.text.trained_length
        chosen = settings.model_dump(include={field.name for field in fields(MediaPolicy)})
        self._policy = MediaPolicy(**chosen, context_tokens=context)
        self._fetcher = Fetcher(settings)
        self._downloading = asyncio.Semaphore(_DOWNLOADING_REQUESTS)
        self._headers = ThreadPoolExecutor(_HEADER_THREADS, "headers")  # so that text never waits behind media
        self.decoder = Decoder(settings.max_decoding_bytes, settings.max_cached_pixel_bytes)

    async def prepare(self, prompt: Prompt, options: Options, limits: Limits, record: Record) -> Prepared:
        """Adds to `record`, which may be that of several prompts. The result holds none of the files' bytes."""
        options.check(self._spec)
        if (
            prompt.truncate is None
            and 3 * len(prompt.turns) > (most := limits.max_input_tokens)
            and prompt.form != "raw"
        ):
            # Each takes a token and a marker on either side, at least.
            raise RequestError(f"The messages take more than {most} tokens (--max-input-tokens).", "messages")
        async with self._messages(prompt, record) as messages:
            drafting = partial(self._builder.draft, messages, options, limits, prompt.form, prompt.truncate)
            draft = await aside_if_large(sum(map(_weight, messages)), drafting)
            decoded = await self.decoder.decode_all(draft.distinct_media)
        request = draft.finish({item: result.spans for item, result in decoded.items()})
        record.images += len(draft.media)
        record.prompt_tokens += len(request.token_ids)
        record.max_tokens = max(record.max_tokens, request.sampling.max_tokens)
        record.image_decode_seconds += sum(result.seconds for result in decoded.values())
        return Prepared(replace(request, id=record.id), [item.describe() for item in draft.media], draft.thinking)

    async def tokenize(self, prompt: Prompt) -> Tokenized:
        """The whole prompt, whatever its `truncate`. Only headers are read, and no model is needed."""
        limit = max(_MIN_TOKENS_LISTED, 2 * self._policy.context_tokens)
        async with self._messages(prompt, Record("")) as messages:
            return await asyncio.to_thread(self._builder.tokenize, messages, prompt.form, limit)

    @asynccontextmanager
    async def _messages(self, prompt: Prompt, record: Record) -> AsyncIterator[list[Message]]:
        if all(isinstance(part, str) for turn in prompt.turns for part in turn.parts):
            record.enter("prepare")
            yield [Message(turn.role, list(map(str, turn.parts))) for turn in prompt.turns]
            return
        record.enter("fetch")
        loop = asyncio.get_running_loop()
        sources = await loop.run_in_executor(self._headers, find_sources, prompt, self._settings)
        urls: dict[str, str] = {}  # each with the place where it first appears
        for source, where in sources:
            for index, url in enumerate(source.urls):
                urls.setdefault(url, f"{where} (frame {index})" if source.kind == "frames" else where)
        async with nullcontext() if all(map(is_inline, urls)) else self._downloading:
            files = await self._fetcher.fetch_all(urls)
            record.enter("prepare")
            yield await loop.run_in_executor(self._headers, self._with_media, prompt, sources, files)

    def _with_media(self, prompt: Prompt, sources: list[tuple[Source, str]], files: dict[str, bytes]) -> list[Message]:
        opened: dict[Source, Media] = {}
        for source, where in sources:
            if source not in opened:
                opened[source] = self._open(source, [files[url] for url in source.urls], where)
        media = (opened[source] for source, _ in sources)
        return [Message(t.role, [p if isinstance(p, str) else next(media) for p in t.parts]) for t in prompt.turns]

    def _open(self, source: Source, files: list[bytes], where: str) -> Media:
        vision, policy = self._spec.vision, self._policy
        if source.kind == "image":
            return ImageFile(files[0], vision, where, source.sizing, policy)
        if source.kind == "video":
            return VideoFile(files[0], vision, where, source.sizing, source.timing, policy)
        return FrameList(files, vision, where, source.sizing, source.timing, policy)


def _weight(message: Message) -> int:
    """About how many characters the message renders to."""
    return _MARKUP_CHARACTERS + sum(len(p) if isinstance(p, str) else _MARKUP_CHARACTERS for p in message.parts)
