"""From a prompt to a `Request`: fetch, read headers, template, decode. Nothing slow runs on the event loop."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial

from deployments.api.body import Json
from deployments.api.openai.fields.content import Prompt
from deployments.api.openai.fields.media import Source, find_sources
from deployments.ingress.media.decoding import Decoder
from deployments.ingress.media.fetch import Fetcher, is_inline
from deployments.ingress.threads import aside_if_large
from deployments.settings import Settings
from deployments.telemetry.record import Record
from engine.checkpoint.spec import ModelSpec
from engine.media.base import Media, MediaPolicy
from engine.media.images import ImageFile
from engine.media.video.file import VideoFile
from engine.media.video.frames import FrameList
from engine.prompt.builder import Draft, Message, RequestBuilder, Tokenized
from engine.prompt.options import Options
from engine.tokenizer import Tokenizer
from engine.types import Limits, Request

__all__ = ["Prepared", "Preparer", "Tokenized"]

_HEADER_THREADS = 4
_DOWNLOADING_REQUESTS = 64  # those that may hold downloaded files at once
_MARKUP_CHARACTERS = 64  # roughly what the template puts around a message or an image
_MIN_TOKENS_LISTED = 2**17  # a client may tokenize a prompt to learn by how much it is too long


class Prepared:
    """A prompt that is within every limit. It holds its files as they came, until `Preparer.finish` decodes them."""

    def __init__(self, draft: Draft, file_bytes: int) -> None:
        self.draft: Draft | None = draft
        self.sampling, self.prompt_tokens, self.priority = draft.sampling, len(draft.token_ids), draft.priority
        self.thinking = draft.thinking  # whether the answer begins inside the model's reasoning
        self.file_bytes, self.pixel_bytes = file_bytes, sum(map(_pixel_bytes, draft.distinct_media))
        self.media: list[Json] = []  # the sizes of each image and video, in order, once they are decoded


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
        """Adds to `record`, which may be that of several prompts."""
        options.check(self._spec)
        if (
            prompt.truncate is None
            and 3 * len(prompt.turns) > (most := limits.max_input_tokens)
            and prompt.form != "raw"
        ):
            # Each takes a token and a marker on either side, at least.
            raise limits.overflow(f"The messages take more than {most} tokens (--max-input-tokens).")
        async with self._messages(prompt, record) as (messages, file_bytes):
            how = prompt.form, prompt.truncate, prompt.variables
            drafting = partial(self._builder.draft, messages, options, limits, *how)
            draft = await aside_if_large(sum(map(_weight, messages)) + len(str(prompt.variables)), drafting)
        self.decoder.check(draft.distinct_media)
        record.images += len(draft.media)
        record.prompt_tokens += len(draft.token_ids)
        record.max_tokens = max(record.max_tokens, draft.sampling.max_tokens)
        return Prepared(draft, file_bytes)

    async def finish(self, prepared: Prepared, record: Record) -> Request:
        """Afterwards nothing holds the files' bytes."""
        draft, prepared.draft = prepared.draft, None
        assert draft is not None
        decoded = await self.decoder.decode_all(draft.distinct_media, draft.cache_salt) if draft.slots else {}
        record.image_decode_seconds += sum(result.seconds for result in decoded.values())
        prepared.media = [item.describe() for item in draft.media]
        request = draft.finish({item: result.spans for item, result in decoded.items()})
        return replace(request, sampling=prepared.sampling)

    async def tokenize(self, prompt: Prompt) -> Tokenized:
        """The whole prompt, whatever its `truncate`. Only headers are read, and no model is needed."""
        limit = max(_MIN_TOKENS_LISTED, 2 * self._policy.context_tokens)
        async with self._messages(prompt, Record("")) as (messages, _):
            return await asyncio.to_thread(self._builder.tokenize, messages, prompt.form, limit, prompt.variables)

    @asynccontextmanager
    async def _messages(self, prompt: Prompt, record: Record) -> AsyncIterator[tuple[list[Message], int]]:
        """Also the size of their files."""
        if all(isinstance(part, str) for turn in prompt.turns for part in turn.parts):
            record.enter("prepare")
            yield self._with_media(prompt, [], {}), 0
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
            messages = await loop.run_in_executor(self._headers, self._with_media, prompt, sources, files)
            yield messages, sum(map(len, files.values()))

    def _with_media(self, prompt: Prompt, sources: list[tuple[Source, str]], files: dict[str, bytes]) -> list[Message]:
        opened: dict[Source, Media] = {}
        for source, where in sources:
            if source not in opened:
                opened[source] = self._open(source, [files[url] for url in source.urls], where)
        media = (opened[source] for source, _ in sources)
        return [
            Message(role, [part if isinstance(part, str) else next(media) for part in parts], reasoning, where)
            for role, parts, reasoning, where in prompt.turns
        ]

    def _open(self, source: Source, files: list[bytes], where: str) -> Media:
        vision, policy = self._spec.vision, self._policy
        if source.kind == "image":
            return ImageFile(files[0], vision, where, source.sizing, policy)
        if source.kind == "video":
            return VideoFile(files[0], vision, where, source.sizing, source.timing, policy)
        return FrameList(files, vision, where, source.sizing, source.timing, policy)


def _weight(message: Message) -> int:
    """About how many characters the message renders to."""
    parts = sum(len(part) if isinstance(part, str) else _MARKUP_CHARACTERS for part in message.parts)
    return _MARKUP_CHARACTERS + parts + len(message.reasoning or "")


def _pixel_bytes(item: Media) -> int:
    frames = item.spec.temporal_patch_size if item.kind == "video" else 1
    return 3 * frames * item.num_tokens * item.spec.token_side**2
