"""A job's rows: where each is in the input, and the line of output that answers it."""

import json
from typing import Any, NamedTuple

_ID_PREFIX = "batch_req_"


class Line(NamedTuple):
    """A line of a JSONL file."""

    number: int  # the row's number, from 1, which is also the line's
    offset: int
    size: int
    repeats: int  # the number of an earlier line with the same custom_id, or 0


class Page(NamedTuple):
    """A page of a file. A file that cannot be opened is one row, whose `page` and `pages` are 0."""

    number: int  # the row's number, from 1
    path: str  # relative to the input folder
    size: int  # of the whole file
    page: int
    pages: int

    @property
    def custom_id(self) -> str:
        return f"{self.path}#{self.page}" if self.page else self.path


Row = Line | Page


def output_line(number: int, custom_id: Any, status: int, body: dict[str, Any], request_id: str | None = None) -> str:
    """OpenAI's batch output format. As in vLLM, `error` is set for every failure, so that one test finds them all."""
    error = None
    if status != 200:
        problem = body["error"]
        error = {"code": problem.get("code") or problem["type"], "message": problem["message"]}
    row_id = f"{_ID_PREFIX}{number}"
    response = {"status_code": status, "request_id": request_id or row_id, "body": body}
    return json.dumps({"id": row_id, "custom_id": custom_id, "response": response, "error": error})


def row_number(output: dict[str, Any]) -> int:
    return int(output["id"].removeprefix(_ID_PREFIX))
