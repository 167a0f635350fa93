"""From a chat body to a `Request`: validate, fetch, decode, template. Nothing slow runs on the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from deployments.api.chat_request import ChatRequest, ImagePart, TextPart
from deployments.fetch import Fetcher
from deployments.telemetry.record import Record
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.inputs.images import ImageFile
from engine.inputs.prompt import Message, RequestBuilder
from engine.inputs.tokenizer import Tokenizer
from engine.types import Limits, Request

_DECODING_THREADS = 4  # also bounds how many full-size pictures are in memory at once


class Preparer:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, fetcher: Fetcher) -> None:
        self._spec, self._fetcher = spec, fetcher
        self._builder = RequestBuilder(spec, tokenizer)
        self._decoding = ThreadPoolExecutor(_DECODING_THREADS, "decode")

    async def prepare(self, chat: ChatRequest, limits: Limits, record: Record) -> Request:
        options = chat.options()
        options.check(self._spec)
        urls = self._image_urls(chat, limits)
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

        def part(given: TextPart | ImagePart) -> str | ImageFile:
            return given.text if given.type == "text" else image(given.image_url.url, given.image_url.max_pixels)

        def build() -> Request:
            messages = [
                Message("system" if message.role == "developer" else message.role, list(map(part, message.content)))
                for message in chat.messages
            ]
            return self._builder.build(messages, options, limits)

        # Text takes the default pool, so that it never waits behind pictures.
        request = await asyncio.get_running_loop().run_in_executor(self._decoding if urls else None, build)
        record.images, record.prompt_tokens = len(request.spans), len(request.token_ids)
        record.max_tokens = request.sampling.max_tokens
        record.image_decode_seconds = sum(file.decode_seconds for file in images.values())
        return replace(request, id=record.id)

    def _image_urls(self, chat: ChatRequest, limits: Limits) -> dict[str, str]:
        """Each distinct URL, and where it first appears."""
        urls: dict[str, str] = {}
        items = len(chat.messages)
        for i, message in enumerate(chat.messages):
            for j, part in enumerate(message.content):
                if part.type == "image_url":
                    urls.setdefault(part.image_url.url, f"messages[{i}].content[{j}]")
                    items += 1
            if 3 * items > limits.max_input_tokens:  # each takes a token and a marker on either side, at least
                raise RequestError(
                    f"The messages and images take more than {limits.max_input_tokens} tokens (--max-input-tokens).",
                    "messages",
                )
        return urls
