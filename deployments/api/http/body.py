"""Reading a request's body into a typed object, with errors that name the field at fault."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import fastapi
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from deployments.ingress.errors import ApiError
from engine.errors import RequestError

MAX_BODY_SECONDS = 120.0
# Some clients put a character set in this header, and those bodies are plain.
_COMPRESSIONS = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b")
_COUNTING_SLICE = 2**18  # characters

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


def _not_supported(harmless: list[Any]) -> str:
    return "Not supported" + (f", except as {' or '.join(map(json.dumps, harmless))}" if harmless else "")


def refusal(field: str, why: str) -> PydanticCustomError:
    """For an object's validator to raise. The error names this field of the object."""
    return PydanticCustomError("unsupported", "{why}", {"why": why, "field": field})


def _list_unsupported(schema: Json, model: Any) -> None:
    for name, harmless in model.unsupported.items():
        schema["properties"][name] = {"enum": [*harmless, None], "description": f"{_not_supported(harmless)}."}


class ApiObject(BaseModel):
    """Null means unset. Unknown fields are ignored, except those that are known to change an answer."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True, json_schema_extra=_list_unsupported)
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # each with its values that ask for nothing
    tagged_lists: ClassVar[tuple[str, ...]] = ("content",)  # a body's lists, at any depth, of a discriminated union

    @model_validator(mode="before")
    @classmethod
    def _clean(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data == [] else data  # PHP writes an empty object as a list
        data = {key: value for key, value in data.items() if value is not None}
        for name in cls.unsupported.keys() & data.keys():
            if data[name] not in (harmless := cls.unsupported[name]):
                raise refusal(name, _not_supported(harmless))
        return data


async def read_body(http: fastapi.Request, limit: int, hold: Callable[[int], None]) -> bytes:
    """`hold` is told the size as it grows, and may refuse."""
    if packed := _COMPRESSIONS.search(http.headers.get("content-encoding", "").lower()):
        raise ApiError(415, f"The body has the Content-Encoding {packed[0]}, which is not read. Send it uncompressed.")
    too_large = ApiError(413, f"The request's body is larger than the limit of {limit} bytes (--payload-limit).")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):  # a stalled upload would hold its slot for ever
            async for part in http.stream():
                body += part
                if len(body) > limit:
                    raise too_large
                hold(len(body))
    except ApiError:
        raise
    except TimeoutError:
        raise ApiError(408, f"The request's body did not arrive within {MAX_BODY_SECONDS:g} seconds.") from None
    except Exception:  # Starlette's ClientDisconnect, or under Serve whatever error ended its call to the proxy
        raise ApiError(400, "The connection closed before the request's body had arrived.") from None
    return bytes(body)


def parse_json(body: bytes, max_values: int) -> Any:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")  # as `json.loads` would
        if _holds_more_values(text, max_values):
            raise RequestError(
                f"The body holds more JSON values than the limit of {max_values} (--max-json-values). "
                "Send fewer messages, parts or tools."
            )
        return json.loads(text)
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None


def _holds_more_values(text: str, limit: int) -> bool:
    """The parser takes up to 30 bytes for each byte of a small value, and holds up every stream until it is done.

    Each value but the outermost follows a comma or an opening bracket that is outside the strings.
    """
    if len(text) <= limit:
        return False
    count, in_string, carried = 1, False, ""
    for start in range(0, len(text), _COUNTING_SLICE):
        piece = (carried + text[start : start + _COUNTING_SLICE]).replace("\\\\", "").replace('\\"', "")
        carried, stretches = "\\" * piece.endswith("\\"), piece.split('"')
        count += sum(map("".join(stretches[in_string::2]).count, ",[{"))
        in_string ^= len(stretches) % 2 == 0
        if count > limit:
            return True
    return False


def validate(kind: type[Body], data: Any, field: str | None = None) -> Body:
    """`field` is the place of `data` in the body, if it is only a part of it.

    A field with several forms is validated alone, as pydantic's errors for a union name all that the value is not.
    """
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        steps = _without_tags(first["loc"], getattr(kind, "tagged_lists", ()))
        where = _path([*steps, first["ctx"]["field"]] if first["type"] == "unsupported" else steps)
        if field:
            where = f"{field}.{where}" if where else field
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise RequestError(f"{where or 'The request'}: {problem.removeprefix('Value error, '):.300}.", where) from None


def _without_tags(location: tuple[int | str, ...], tagged_lists: tuple[str, ...]) -> list[int | str]:
    """After an index into one of these lists, pydantic puts the item's type."""
    return [
        step
        for i, step in enumerate(location)
        if not (i > 1 and isinstance(location[i - 1], int) and location[i - 2] in tagged_lists)
    ]


def _path(steps: list[int | str]) -> str | None:
    """As a client would write it."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in steps)[1:] or None
