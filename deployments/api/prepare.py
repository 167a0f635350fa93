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
from engine.inputs.options import Options
from engine.inputs.prompt import Message, RequestBuilder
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
        urls = self._image_urls(prompt, limits)
        files = {}
        if urls:
            record.enter("fetch")
            files = await self._fetcher.fetch_all(urls)
        record.enter("prepare")

        images: dict[tuple[str, int | None], ImageFile] = {}

        def image(url: str, max_pixels: int | None) -> ImageFile:
            if (url, max_pixels) not in images:
                images[url, max_pixels] = ImageFile(files[url], self._spec.vision, urls[url], max_pixels)
            return images[url, max_pixels]

        def part(given: str | Placed) -> str | ImageFile:
            return given if isinstance(given, str) else image(given.part.image_url.url, given.part.image_url.max_pixels)

        def build() -> Request:
            messages = [Message(turn.role, list(map(part, turn.parts))) for turn in prompt.turns]
            return self._builder.build(messages, options, limits)

        # Text takes the default pool, so that it never waits behind pictures.
        request = await asyncio.get_running_loop().run_in_executor(self._decoding if urls else None, build)
        record.images, record.prompt_tokens = len(request.spans), len(request.token_ids)
        record.max_tokens = request.sampling.max_tokens
        record.image_decode_seconds = sum(file.decode_seconds for file in images.values())
        return Prepared(replace(request, id=record.id), [])

    def _image_urls(self, prompt: Prompt, limits: Limits) -> dict[str, str]:
        """Each distinct URL, and where it first appears."""
        urls: dict[str, str] = {}
        items = len(prompt.turns)
        for turn in prompt.turns:
            for part in turn.parts:
                if isinstance(part, Placed):
                    urls.setdefault(part.part.image_url.url, part.where)
                    items += 1
            if 3 * items > limits.max_input_tokens:  # each takes a token and a marker on either side, at least
                raise RequestError(
                    f"The messages and images take more than {limits.max_input_tokens} tokens (--max-input-tokens).",
                    "messages",
                )
        return urls
