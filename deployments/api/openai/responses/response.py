"""The response around the output items, whole or as a stream."""

import json
import time
from collections.abc import AsyncIterator
from itertools import count

from deployments.api.http.body import Json
from deployments.api.http.boxes import BoxLister
from deployments.api.http.repetition import repairs
from deployments.api.http.streaming import sse
from deployments.api.openai.errors import in_openai_terms
from deployments.api.openai.responses.errors import renamed
from deployments.api.openai.responses.output import OutputItems, status_after
from deployments.ingress.errors import ApiError
from deployments.ingress.exchange import Events
from deployments.ingress.prepare import Prepared
from engine.errors import RequestError
from engine.output.events import Answer, Usage, collect
from engine.output.parser import OutputParser


def encoded_head(response_id: str, model: str, echo: Json) -> str:
    """The members that never change, as JSON. A stream sends them three times, and the tools may be large."""
    head = {"id": response_id, "object": "response", "created_at": int(time.time()), "model": model} | echo
    try:
        return json.dumps(head, separators=(",", ":"), allow_nan=False)[1:-1]
    except (ValueError, RecursionError):
        raise RequestError("A schema in tools or text.format holds NaN or Infinity, or nests too deeply.") from None


class ResponseWriter:
    def __init__(self, head: str, prepared: Prepared, output: OutputItems, boxes: BoxLister) -> None:
        self._head, self._prepared, self._output, self._boxes = head, prepared, output, boxes
        self._numbers = count()

    def whole(self, answer: Answer) -> str:
        # An `Answer` does not say which tokens are its text's, and the events do.
        self._output.add(events := OutputParser(self._prepared.request).parse(answer.outputs))
        return self._response(self._status(), self._boxes.of(collect(events)))  # these events' calls have new ids

    async def events(self, batches: AsyncIterator[Events]) -> AsyncIterator[str]:
        yield self._state("created", "in_progress") + self._state("in_progress", "in_progress")
        try:
            async for _, events in self._boxes.watching(batches):
                yield "".join(map(self._event, self._output.add(events)))  # one write for all of them
        except (ApiError, RequestError) as error:
            yield self._failure(renamed(error))
        else:
            yield self._state(self._status(), self._status(), **self._boxes.streamed())

    def _failure(self, error: ApiError) -> str:
        """The `openai` client raises only on an event that has the member `error`, so the first has that too."""
        body = in_openai_terms(error)[1]
        problem = {name: body["error"][name] for name in ("code", "message", "param")}
        code = (
            "server_error" if error.status >= 500 else {429: "rate_limit_exceeded"}.get(error.status, "invalid_prompt")
        )
        notice = self._event({"type": "error"} | problem | {"code": error.code or code} | body)
        return notice + self._state("failed", "failed", error={"code": code, "message": str(error)})

    def _event(self, event: Json) -> str:
        return sse(event | {"sequence_number": next(self._numbers)}, event["type"])

    def _state(self, name: str, status: str, **members: object) -> str:
        opening = self._event({"type": f"response.{name}"}).removesuffix("}\n\n")
        return f'{opening},"response":{self._response(status, members)}}}\n\n'

    def _status(self) -> str:
        assert self._output.finish
        return status_after(self._output.finish)

    def _response(self, status: str, members: Json) -> str:
        finish, sampling, media = self._output.finish, self._prepared.request.sampling, self._prepared.media
        state: Json = {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "output": self._output.items,
            "usage": _usage(finish.usage) if finish else None,
        }
        if finish:
            state |= ({"media": media} if media else {}) | repairs(finish)
            state |= {"finish_reason": finish.reason} if finish.reason == "repetition" else {}
        return f"{{{self._head},{json.dumps(state | members, separators=(',', ':'))[1:]}"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
