"""From a row to its line of output, through the server's own routes. Nothing here knows of Ray."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import Any, NamedTuple

from fastapi import Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from deployments.api.anthropic import routes as anthropic
from deployments.api.errors import error_response
from deployments.api.http.body import Json, validate
from deployments.api.http.routing import body_type, typed_body
from deployments.api.openai import routes as openai
from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.retrieval import routes as retrieval
from deployments.batch.inputs import parse_line, read_file
from deployments.batch.rows import Line, Page, Row, output_line
from deployments.batch.storage import Location
from deployments.ingress.errors import ApiError, as_api_error
from deployments.ingress.exchange import Exchange
from deployments.ingress.prepare import media_policy
from deployments.ingress.service import Service
from engine.errors import RequestError, SetupError
from engine.media.documents import Document, open_document
from engine.media.source import MediaSource
from engine.prompt.chat import Chat

logger = logging.getLogger(__name__)

CHAT_URL = "/v1/chat/completions"
PAGE_MARKER = "<image>"
_PAGE_URL = "data:,page"
_OPEN_DOCUMENTS = 4  # a file's rows arrive together, and a page that is in progress keeps its own document open
_BUSY_SECONDS = 0.5
_LENGTH_NAMES = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_ROUTES: dict[str, Callable[..., Awaitable[Response]]] = {
    route.path: route.endpoint
    for router in (openai.router, retrieval.router, anthropic.router)
    for route in router.routes
    if isinstance(route, APIRoute) and route.methods == {"POST"}
}


@dataclass(frozen=True)
class Task:
    """What to ask about each row."""

    source: Location  # the JSONL file, or the folder that holds the pages
    body: Json = field(default_factory=dict)  # the fields of every request, unless its line has its own
    prompt: str | None = None
    dpi: float | None = None

    def defaults_for(self, url: str, own: Json) -> Json:
        """`body`, with its limit on an answer's length under this route's name for it, unless the line has its own."""
        defaults = {name: value for name, value in self.body.items() if name not in _LENGTH_NAMES}
        lengths = [self.body[name] for name in _LENGTH_NAMES if name in self.body]
        if lengths and own.keys().isdisjoint(_LENGTH_NAMES):
            defaults["max_output_tokens" if url == "/v1/responses" else "max_tokens"] = lengths[0]
        return defaults

    def check_field_names(self) -> None:
        """The routes ignore a field that they do not know, but here a misspelt one would spoil a whole job."""
        types = [ChatRequest] if self.prompt is not None else map(body_type, _ROUTES.values())
        known = {name for each in types for name in (*each.model_fields, *getattr(each, "unsupported", ()))}
        for name in self.body.keys() - known:
            guesses = "".join(f" Did you mean {guess}?" for guess in get_close_matches(name, known, 1))
            raise SetupError(f"--body has {name!r}, which is not a field of a request.{guesses}")

    def page_request(self) -> "_PageRequest":
        """The page goes at the marker in the prompt, or else before it."""
        before, _, after = (self.prompt or "").rpartition(PAGE_MARKER)
        page = {"type": "image_url", "image_url": {"url": _PAGE_URL}}
        content = [part if part is page else {"type": "text", "text": part} for part in (before, page, after) if part]
        earlier = self.body.get("messages") or []
        messages = [*earlier, {"role": "user", "content": content}] if isinstance(earlier, list) else earlier
        return _whole(validate(_PageRequest, self.body | {"messages": messages}))


class _PageRequest(ChatRequest):
    """Its page is already open, which saves sending the whole file as base64 for each of its pages."""

    _chat: Chat | None = None

    def as_chat(self, max_video_frames: int) -> Chat:
        chat, self._chat = self._chat, None
        return chat or super().as_chat(max_video_frames)


class Answered(NamedTuple):
    line: str
    pages: int  # the images that the model read


class Unavailable(Exception):
    """The model or the storage has failed, which is no fault of the row's. The job stops, and can be run again."""


@dataclass
class _Asked:
    """What is known of a row so far. A line's fields are learnt only as it is read."""

    custom_id: Any = None
    url: str = CHAT_URL


class Answerer:
    def __init__(self, service: Service, task: Task) -> None:
        self._service, self._task, self._settings = service, task, service.settings
        self._document = lru_cache(_OPEN_DOCUMENTS)(
            lambda path, size: asyncio.ensure_future(asyncio.to_thread(self._open, path, size))
        )

    async def answer(self, row: Row) -> Answered:
        asked = _Asked(row.custom_id if isinstance(row, Page) else None)
        while True:
            try:
                async with self._service.accept("batch", {}) as exchange:
                    read = (
                        self._read_page(row, exchange)
                        if isinstance(row, Page)
                        else self._read_line(row, exchange, asked)
                    )
                    body = await read
                    reply = await _ROUTES[asked.url](body, exchange)
                return Answered(_line(row, asked, reply, exchange.record.id), exchange.record.images)
            except OSError as error:
                raise Unavailable(f"The input cannot be read: {error}") from None
            except Exception as error:
                refusal = as_api_error(error)
                if refusal.status == 503 and refusal.retry:
                    raise Unavailable(str(refusal)) from None
                if not isinstance(error, ApiError | RequestError):
                    logger.exception("Row %d failed.", row.number)
                if refusal.status != 429:
                    return Answered(_line(row, asked, error_response(refusal, CHAT_URL)), 0)
            await asyncio.sleep(_BUSY_SECONDS)  # other rows hold the memory

    async def _read_line(self, row: Line, exchange: Exchange, asked: _Asked) -> BaseModel:
        if row.size > (most := self._settings.payload_limit):
            raise ApiError(413, f"Line {row.number} is larger than the limit of {most} bytes (--payload-limit).")
        exchange.hold_body(row.size)
        return await asyncio.to_thread(self._parse, row, asked)

    def _parse(self, row: Line, asked: _Asked) -> BaseModel:
        request = parse_line(self._task.source.read(row.offset, row.size), row.number)
        asked.custom_id, url = request.get("custom_id"), request.get("url") or CHAT_URL
        if asked.custom_id is None:
            raise RequestError(f"Line {row.number} has no custom_id.", "custom_id")
        if row.repeats:
            raise RequestError(f"Line {row.number} has the same custom_id as line {row.repeats}.", "custom_id")
        if str(request.get("method") or "POST").upper() != "POST":
            raise RequestError(f"The method of line {row.number} must be POST.", "method")
        if not isinstance(url, str) or url not in _ROUTES:
            raise RequestError(f"The url of line {row.number} must be one of {', '.join(_ROUTES)}.", "url")
        if not isinstance(body := request.get("body"), dict):
            raise RequestError(f"Line {row.number} must have a body that is a JSON object.", "body")
        asked.url = url
        # Clients write null for a length that they did not set. In any other field, it cancels the default.
        body = {name: value for name, value in body.items() if value is not None or name not in _LENGTH_NAMES}
        return _whole(typed_body(self._task.defaults_for(url, body) | body, body_type(_ROUTES[url]), self._settings))

    async def _read_page(self, row: Page, exchange: Exchange) -> BaseModel:
        exchange.hold_body(row.size // max(1, row.pages))
        document = await asyncio.shield(self._document(row.path, row.size))
        if not row.pages:
            problem = "could not be opened when the job first started, so its pages have no rows"
            raise RequestError(f"{row.path} {problem}. It opens now, so read it in a job of its own.")
        if document.num_pages != row.pages:
            raise RequestError(f"{row.path} has changed since the job started.")
        return await asyncio.to_thread(self._with_page, document, row.page)

    def _open(self, path: str, size: int) -> Document:
        data = read_file(self._task.source, path, size, self._settings)
        return open_document(data, path, media_policy(self._settings, self._service.spec))

    def _with_page(self, document: Document, number: int) -> ChatRequest:
        body = self._task.page_request()
        chat = body.as_chat(self._settings.max_video_frames)
        *earlier, last = chat.messages
        page = partial(document.page, number, self._service.spec.vision, dpi=self._task.dpi)
        parts = [page(part.sizing) if isinstance(part, MediaSource) else part for part in last.parts]
        body._chat = replace(chat, messages=[*earlier, last._replace(parts=parts)])
        return body


def _whole(body: Any) -> Any:
    if getattr(body, "stream", False):
        raise RequestError("A batch writes whole replies, so stream must be false.", "stream")
    return body


def _line(row: Row, asked: _Asked, reply: Response, request_id: str | None = None) -> str:
    return output_line(row.number, asked.custom_id, reply.status_code, json.loads(bytes(reply.body)), request_id)
