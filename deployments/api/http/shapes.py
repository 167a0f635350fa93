"""Pieces of JSON that are the same in every wire format."""

from importlib.metadata import version
from typing import Annotated, Any

from pydantic import Field

from engine.prompt.chat import Format

VERSION = version("qwen2vl-serve")

MediaSizes = Annotated[
    list[dict[str, Any]],
    Field(
        description="For each image and video: type, width, height, processed_width, processed_height and tokens. "
        "A video also has frames, and lost_frames if some of its file's frames were missing or could not be decoded."
    ),
]


def wrapped_schema(value: Any, where: str) -> Format:
    """From a value that is a JSON schema, or that holds one under `schema`."""
    if isinstance(value, dict) and "schema" in value:
        return Format("json_schema", value["schema"], f"{where}.schema")
    return Format("json_schema", value, where)


def finite(logprob: float) -> float:
    """JSON has no infinity. This is what OpenAI sends for a token that is out of the question."""
    return max(logprob, -9999.0)
