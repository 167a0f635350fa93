"""From a `Chat` to a `Request`: fetching, reading headers, the template, the grammar and decoding.

Nothing slow runs on the event loop.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from dataclasses import fields
from functools import partial

from deployments.ingress.media.decoding import Decoder
from deployments.ingress.media.fetch import Fetcher, Hold, hold_nothing, is_inline
from deployments.ingress.threads import aside_if_large
from deployments.settings import Settings
from deployments.telemetry.record import Record
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.media.base import Description, Media, MediaPolicy
from engine.media.documents import Document, open_document
from engine.media.documents.pdf import is_pdf
from engine.media.source import MediaSource
from engine.prompt.builder import Prompt, RequestBuilder
from engine.prompt.chat import Chat
from engine.prompt.encoding import Tokenized
from engine.prompt.grammar.formats import SchemaLimits
from engine.prompt.options import Options
from engine.prompt.template import with_template_defaults
from engine.tokenizer import Tokenizer
from engine.types import Limits, Request

_HEADER_THREADS = 4
_DOWNLOADING_REQUESTS = 64  # those that may hold downloaded files at once
_MARKUP_CHARACTERS = 64  # roughly what the template puts around a message or an image
_MIN_TOKENS_LISTED = 2**17  # a client may tokenize a prompt to learn by how much it is too long


class Prepared:
    """A prompt that is within every limit. It holds its files as they came, until `Preparer.finish` decodes them."""

    def __init__(self, prompt: Prompt, file_bytes: int) -> None:
        self.request, self.placeholders = prompt  # the request has no spans or positions yet
        self.file_bytes, self.pixel_bytes = file_bytes, sum(map(_pixel_bytes, prompt.distinct_media))
        self.media: list[Description] = []  # the sizes of each image and video, once they are decoded


def media_policy(settings: Settings, spec: ModelSpec) -> MediaPolicy:
    # A video's share of the context comes from the settings, so that its size never depends on free memory.
    context = settings.max_input_tokens or settings.max_total_tokens or spec.text.trained_length
    chosen = settings.model_dump(include={field.name for field in fields(MediaPolicy)})
    return MediaPolicy(**chosen, context_tokens=context)


class Preparer:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, settings: Settings) -> None:
        self._spec, self._settings, self._template_defaults = spec, settings, tokenizer.template_defaults
        schema_limits = SchemaLimits(settings.max_schema_bytes, settings.max_schema_depth)
        self._builder = RequestBuilder(spec, tokenizer, schema_limits)
        self._policy = media_policy(settings, spec)
        one_prompt = settings.max_images + settings.max_videos * settings.max_video_frames
        self._most_files = settings.max_retrieval_inputs + one_prompt  # over all the prompts of a request
        self._fetcher = Fetcher(settings)
        self._downloading = asyncio.Semaphore(_DOWNLOADING_REQUESTS)
        self._headers = ThreadPoolExecutor(_HEADER_THREADS, "headers")  # so that text never waits behind media
        self._pdf_headers = ThreadPoolExecutor(_HEADER_THREADS, "pdf-headers")  # nor pictures behind a PDF that hangs
        self._grammars = ThreadPoolExecutor(2, "grammar")  # each waits for a process, and should hold up nothing else
        self.decoder = Decoder(settings.max_decoding_bytes, settings.max_cached_pixel_bytes)

    async def prepare(
        self, chat: Chat, options: Options, limits: Limits, record: Record, hold: Hold = hold_nothing
    ) -> Prepared:
        """Adds to `record`, which may be that of several prompts."""
        return (await self.prepare_all([chat], options, limits, record, hold=hold))[0]

    async def prepare_all(
        self,
        chats: Sequence[Chat],
        options: Options,
        limits: Limits,
        record: Record,
        check: Callable[[Record], None] = lambda _: None,
        hold: Hold = hold_nothing,
    ) -> list[Prepared]:
        """The limits on downloads hold for the chats together, and a file that several of them name is fetched once.

        `check` may refuse the request after each prompt, before the others take any time.
        """
        for chat in chats:  # each message takes at least its role and a special token on either side
            if (
                chat.truncate is None
                and chat.form != "raw"
                and 3 * len(chat.messages) > (most := limits.max_input_tokens)
            ):
                raise limits.overflow(f"The messages take more than {most} tokens (--max-input-tokens).")
        chats = [with_template_defaults(chat, self._template_defaults, options.thinking_token_budget) for chat in chats]
        prepared = []
        async with self._opened(chats, record, hold) as (opened, file_bytes):
            for chat in opened:
                prompt = await aside_if_large(_weight(chat), partial(self._builder.prompt, chat, options, limits))
                prepared.append(prompt)
                record.prompt_tokens += len(prompt.request.token_ids)
                check(record)
                if len(opened) > 1:
                    await asyncio.sleep(0)  # short prompts are built on the event loop, and there may be thousands
        shares = [file_bytes] + [0] * (len(chats) - 1)
        return [await self._checked(*each, record) for each in zip(chats, prepared, shares, strict=True)]

    async def _checked(self, chat: Chat, prompt: Prompt, file_bytes: int, record: Record) -> Prepared:
        self.decoder.check(prompt.distinct_media)
        if chat.needs_grammar:  # after the prompt, so that one which is too long is refused quickly
            loop = asyncio.get_running_loop()
            prompt = await loop.run_in_executor(self._grammars, self._builder.constrain, prompt, chat)
        record.images += len(prompt.media)
        record.max_tokens = max(record.max_tokens, prompt.request.sampling.max_tokens)
        return Prepared(prompt, file_bytes)

    async def finish(self, prepared: Prepared, record: Record) -> Request:
        """Decodes the files. Afterwards nothing holds their bytes."""
        prompt, prepared.placeholders = Prompt(prepared.request, prepared.placeholders), []
        media = prompt.distinct_media
        decoded = await self.decoder.decode_all(media, prompt.request.cache_salt) if media else {}
        record.image_decode_seconds += sum(result.seconds for result in decoded.values())
        prepared.media = [item.describe() for item in prompt.media]
        return prompt.finish({item: result.spans for item, result in decoded.items()})

    async def tokenize(self, chat: Chat, hold: Hold = hold_nothing) -> Tokenized:
        """Only the files' headers are read, and no model is needed."""
        limit = max(_MIN_TOKENS_LISTED, 2 * self._policy.context_tokens)
        chat = with_template_defaults(chat, self._template_defaults)
        async with self._opened([chat], Record(""), hold) as ([opened], _):
            return await asyncio.to_thread(self._builder.tokenize, opened, limit)

    @asynccontextmanager
    async def _opened(
        self, chats: Sequence[Chat], record: Record, hold: Hold
    ) -> AsyncIterator[tuple[Sequence[Chat], int]]:
        """The chats with their sources fetched and their headers read, and the size of their files."""
        by_chat = [[part for part in chat.parts if isinstance(part, MediaSource)] for chat in chats]
        if not any(by_chat):
            record.enter("prepare")
            yield chats, 0
            return
        record.enter("fetch")
        for own in filter(None, by_chat):
            self._check_counts(own)
        # A query that is paired with many documents is in each pair's chat, but is opened once.
        sources = list({id(source): source for own in by_chat for source in own}.values())
        if len(chats) > 1:
            self._check_total(sum(len(each.urls) for each in sources))
        urls: dict[str, str] = {}  # each with the place where it first appears
        for source in sources:
            for index, url in enumerate(source.urls):
                urls.setdefault(url, f"{source.where} (frame {index})" if source.kind == "frames" else source.where)
        async with nullcontext() if all(map(is_inline, urls)) else self._downloading:
            files = await self._fetcher.fetch_all(urls, hold)
            record.enter("prepare")
            threads = self._pdf_headers if any(map(is_pdf, files.values())) else self._headers
            opened = await asyncio.get_running_loop().run_in_executor(threads, self._open, chats, sources, files)
            yield opened, sum(map(len, files.values()))

    def _check_total(self, count: int) -> None:
        if count > (most := self._most_files):
            raise RequestError(f"The request has {count} images and frames; the limit is {most}. Send fewer inputs.")

    def _check_counts(self, sources: list[MediaSource]) -> None:
        if self._spec.language_model_only:
            where = sources[0].where
            raise RequestError(f"This server takes only text (--language-model-only), but {where} is not text.", where)
        settings, images = self._settings, sum(source.kind == "image" for source in sources)
        counts = {"images": (images, settings.max_images), "videos": (len(sources) - images, settings.max_videos)}
        for kind, (count, most) in counts.items():
            if count > most:
                raise RequestError(f"The request has {count} {kind}; the limit is {most} (--max-{kind}).", "messages")
        for source in sources:
            if len(source.urls) > (most := settings.max_video_frames):
                message = f"The video at {source.where} has more frames than the limit of {most} (--max-video-frames)."
                raise RequestError(message, source.where)

    def _open(self, chats: Sequence[Chat], sources: list[MediaSource], files: dict[str, bytes]) -> list[Chat]:
        spec, policy = self._spec.vision, self._policy
        by_url: dict[str, Document] = {}
        documents: dict[MediaSource, Document] = {}
        for source in sources:
            if source.kind == "image":
                url = source.urls[0]
                documents[source] = by_url[url] = by_url.get(url) or open_document(files[url], source.where, policy)
        pages = {source: source.count_pages(document) for source, document in documents.items()}
        for chat in chats:
            self._check_pages([part for part in chat.parts if isinstance(part, MediaSource) and part in pages], pages)
        if len(chats) > 1:
            self._check_total(sum(pages.get(source, len(source.urls)) for source in sources))
        media = {
            source: source.open_pages(documents[source], spec)
            if source in documents
            else [source.open([files[url] for url in source.urls], spec, policy)]
            for source in dict.fromkeys(sources)
        }
        return [chat.with_media(lambda source, _: media[source]) for chat in chats]

    def _check_pages(self, sources: list[MediaSource], pages: dict[MediaSource, int]) -> None:
        if (count := sum(pages[source] for source in sources)) > (most := self._settings.max_images):
            longest = max(sources, key=pages.__getitem__)
            room = max(1, most - count + pages[longest])
            raise RequestError(
                f"The request has {count} images and pages; the limit is {most} (--max-images). The file at "
                f'{longest.where} gives {pages[longest]} of them. Pick fewer with "pages" beside its data, as in '
                f'"pages": "1-{room}", and send the others in further requests.',
                longest.where,
            )


def _weight(chat: Chat) -> float:
    """About how many characters the chat renders to. What holds JSON is taken to be large."""
    if chat.tools or chat.template_variables or any(message.tool_calls for message in chat.messages):
        return float("inf")
    parts = sum(len(part) if isinstance(part, str) else _MARKUP_CHARACTERS for part in chat.parts)
    return (
        parts
        + len(chat.token_ids or ())
        + sum(_MARKUP_CHARACTERS + len(message.reasoning or "") for message in chat.messages)
    )


def _pixel_bytes(item: Media) -> int:
    frames = item.spec.temporal_patch_size if item.kind == "video" else 1
    return 3 * frames * item.num_tokens * item.spec.token_side**2
