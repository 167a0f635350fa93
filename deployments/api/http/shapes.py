"""Pieces of JSON that are the same in every wire format."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Annotated, Any

from pydantic import Field

from engine.prompt.chat import Format
from engine.prompt.template import RESERVED_VARIABLES

VERSION = version("qwen2vl-serve")

MediaSizes = Annotated[
    list[dict[str, Any]],
    Field(
        description="For each image and video: type, width, height, processed_width, processed_height and tokens. "
        "A video also has frames, and lost_frames if some of its file's frames were missing or could not be decoded. "
        "A page of a PDF or a TIFF is an image that also has page, and page_count for its file. "
        "A PDF's also has page_width and page_height, in points."
    ),
]


def wrapped_schema(value: Any, where: str) -> Format:
    """From a value that is a JSON schema, or that holds one under `schema`."""
    if isinstance(value, dict) and "schema" in value:
        return Format("json_schema", value["schema"], f"{where}.schema")
    return Format("json_schema", value, where)


def check_template_variables(names: Iterable[str]) -> None:
    if taken := RESERVED_VARIABLES.intersection(names):
        raise ValueError(f"{min(taken)} is not a variable that a request may set")


def finite(logprob: float) -> float:
    """JSON has no infinity. This is what OpenAI sends for a token that is out of the question."""
    return max(logprob, -9999.0)
