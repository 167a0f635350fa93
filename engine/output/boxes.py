"""An answer's boxes and points, moved from the model's units to the pictures as they were sent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from engine.checkpoint.spec import BoxUnits
from engine.errors import RequestError
from engine.output.box_notations import Mark, marks_in_call, marks_in_text
from engine.output.events import Answer
from engine.tags import CALL_BEGINS, THINKING_ENDS
from engine.tokenizer import Tokenizer

ImageChoice = int | Literal["last"] | None  # None leaves it open which image the boxes are on
_Size = tuple[float, float]
_TYPES: dict[int, Literal["point", "box", "quad"]] = {2: "point", 4: "box", 8: "quad"}


@dataclass(frozen=True)
class Box:
    """The origin is the top left corner of the picture as a viewer shows it. x runs to the right, and y down."""

    type: Literal["point", "box", "quad"]
    label: str | None
    image: int | None  # its index among the prompt's media, or None if it could be on several
    page: int | None  # that image's number in its file, if the file has pages
    coordinates: list[float] | None  # x, y, x, y, … in the original's pixels, or in a PDF page's points
    relative: list[float] | None  # the same, as fractions of the width and the height
    written: list[float]  # the model's own numbers
    tool_call_id: str | int | None  # of the call whose arguments have it


def find_boxes(
    answer: Answer,
    tokenizer: Tokenizer,
    media: Sequence[Mapping[str, Any]],
    units: BoxUnits,
    image: ImageChoice = None,
    begins_in_reasoning: bool = False,
) -> list[Box]:
    """Those of the text and then those of the calls. `media` has `Media.describe` of each image and video."""
    # The text is decoded anew, since the answer's own may lack the special tokens that mark boxes.
    token_ids = (output.token_id for output in answer.outputs if output.token_id is not None)
    text = b"".join(map(tokenizer.token_bytes, token_ids)).decode(errors="replace")
    if begins_in_reasoning:
        text = text.partition(THINKING_ENDS)[2]
    if answer.tool_calls:
        text = text.partition(CALL_BEGINS)[0]
    canvas = Canvas(media, units, image)
    boxes = [canvas.place(mark) for mark in marks_in_text(text)]
    for call in answer.tool_calls:
        boxes += [canvas.place(mark, call.id) for mark in marks_in_call(call.name, call.arguments)]
    return boxes


def candidates(kinds: Sequence[str], image: ImageChoice) -> Sequence[int]:
    """The indices of the media that a box could be on. Each of `kinds` is "image" or "video"."""
    images = [index for index, kind in enumerate(kinds) if kind == "image"]
    if image is None:
        return range(len(kinds))
    if image == "last":
        return images[-1:]
    if image not in images:
        problem = "that is a video" if 0 <= image < len(kinds) else f"the prompt has {len(kinds)} images and videos"
        raise RequestError(f"box_image is {image!s:.20}, but {problem}. They are counted from 0.", "box_image")
    return [image]


class Canvas:
    """All that can be said of where marks lie: whatever is the same for every picture that they could be on."""

    def __init__(self, media: Sequence[Mapping[str, Any]], units: BoxUnits, image: ImageChoice = None) -> None:
        indices = candidates([item["type"] for item in media], image)
        items = [media[index] for index in indices]
        self._image = indices[0] if [item["type"] for item in items] == ["image"] else None
        self._page = None if self._image is None else items[0].get("page")
        self._size = _only({_size(item, "page_" if "page_width" in item else "") for item in items})
        if isinstance(units, str):
            self._extent = _only({_size(item, "processed_" if units == "processed_pixels" else "") for item in items})
        else:
            self._extent = units, units

    def place(self, mark: Mark, tool_call_id: str | int | None = None) -> Box:
        numbers, relative, coordinates = mark.numbers, None, None
        if len(numbers) == 4:  # models sometimes write the corners in another order
            (left, right), (top, bottom) = sorted(numbers[::2]), sorted(numbers[1::2])
            numbers = left, top, right, bottom
        if self._extent:
            fractions = [min(max(value / self._extent[i % 2], 0.0), 1.0) for i, value in enumerate(numbers)]
            relative = [round(value, 6) for value in fractions]
            if self._size:
                coordinates = [round(value * self._size[i % 2], 2) for i, value in enumerate(fractions)]
        kind, written = _TYPES[len(numbers)], list(mark.numbers)
        return Box(kind, mark.label, self._image, self._page, coordinates, relative, written, tool_call_id)


def _size(item: Mapping[str, Any], prefix: str) -> _Size:
    return item[f"{prefix}width"], item[f"{prefix}height"]


def _only(sizes: set[_Size]) -> _Size | None:
    return sizes.pop() if len(sizes) == 1 else None
