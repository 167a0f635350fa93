"""The fields that say which pages of a file are read, which are the same in every wire format."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from deployments.api.http.body import ApiObject
from engine.media.documents.selection import PageRanges, parse_pages


def _ranges(value: Any) -> PageRanges:
    return parse_pages(",".join(map(str, value)) if isinstance(value, list) else str(value))


class PageOptions(ApiObject):
    pages: Annotated[
        PageRanges | None, PlainValidator(_ranges, json_schema_input_type=str | int | list[int] | None)
    ] = None
    """The pages to read from a PDF or a TIFF, numbered from 1, as in "1-3,7" or "5-". Default: all."""
    dpi: Annotated[float, Field(ge=1, le=2400)] | None = None
    """The resolution at which a PDF is rendered, or to which a TIFF is reduced. Default: 150 for a PDF."""


def page_options(*layers: PageOptions) -> dict[str, Any]:
    """The arguments for a `MediaSource`. A later layer overrules an earlier one."""
    return {name: value for layer in layers for name in PageOptions.model_fields if (value := getattr(layer, name))}
