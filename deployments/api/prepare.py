"""From a chat body to a `Request`: validate, fetch, decode, template. Nothing slow runs on the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from deployments.api.content import Placed, Prompt
from deployments.api.wire import Json
from deployments.fetch import Fetcher
from deployments.settings import Settings
from deployments.telemetry.record import Record
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.inputs.images import ImageFile
from engine.inputs.media import Sizing
from engine.inputs.options import Options
from engine.inputs.prompt import Message, RequestBuilder, Tokenized
from engine.inputs.tokenizer import Tokenizer
from engine.types import Limits, Request

_DECODING_THREADS = 4  # also bounds how many full-size pictures are in memory at once


class Prepared(NamedTuple):
    request: Request
    media: list[Json]  # the original and processed size of each image and video, in order


class Preparer:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, settings: Settings) -> None:
        self._spec, self._fetcher = spec, Fetcher(settings.allowed_media_hosts)
        self._builder = RequestBuilder(spec, tokenizer)
        self._decoding = ThreadPoolExecutor(_DECODING_THREADS, "decode")

    async def prepare(self, prompt: Prompt, options: Options, limits: Limits, record: Record) -> Prepared:
        options.check(self._spec)
        record.enter("fetch")
        messages = await self._messages(prompt, limits.max_input_tokens)
        record.enter("prepare")
        draft = await asyncio.to_thread(self._builder.draft, messages, options, limits, prompt.form, prompt.truncate)
        loop = asyncio.get_running_loop()
        request = draft.finish({m: await loop.run_in_executor(self._decoding, m.decode) for m in draft.distinct_media})
        record.images += len(draft.media)
        record.prompt_tokens += len(request.token_ids)
        record.max_tokens = max(record.max_tokens, request.sampling.max_tokens)
        return Prepared(replace(request, id=record.id), [item.describe() for _, item in draft.media])

    async def tokenize(self, prompt: Prompt) -> Tokenized:
        messages = await self._messages(prompt, 2**18)
        return await asyncio.to_thread(self._builder.tokenize, messages, prompt.form, 2**18)

    async def _messages(self, prompt: Prompt, most: int) -> list[Message]:
        files = await self._fetcher.fetch_all(self._image_urls(prompt, most))

        def part(given: str | Placed) -> str | ImageFile:
            if isinstance(given, str):
                return given
            image = given.part.image_url
            return ImageFile(files[image.url], self._spec.vision, given.where, Sizing(max_pixels=image.max_pixels))

        return await asyncio.to_thread(lambda: [Message(t.role, list(map(part, t.parts))) for t in prompt.turns])

    def _image_urls(self, prompt: Prompt, most: int) -> dict[str, str]:
        """Each distinct URL, and where it first appears."""
        urls: dict[str, str] = {}
        items = len(prompt.turns)
        for turn in prompt.turns:
            for part in turn.parts:
                if isinstance(part, Placed):
                    urls.setdefault(part.part.image_url.url, part.where)
                    items += 1
            if 3 * items > most:  # each takes a token and a marker on either side, at least
                raise RequestError(
                    f"The messages and images take more than {most} tokens (--max-input-tokens).",
                    "messages",
                )
        return urls
