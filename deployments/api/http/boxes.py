"""`return_boxes`, which is the same in every wire format: its fields, and the list in the reply."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from deployments.api.http.body import ApiObject, Json, refusal
from deployments.ingress.exchange import Events
from deployments.ingress.prepare import Prepared
from deployments.ingress.service import Service
from engine.output.boxes import Box, candidates, find_boxes
from engine.output.events import Answer, Event, Finish, collect
from engine.prompt.builder import Prompt

Boxes = Annotated[list[Box], Field(description="The answer's boxes and points, if the request has `return_boxes`.")]


def _or_else(expected: str) -> WrapValidator:
    """One message for a union, in place of pydantic's one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {expected}") from None

    return WrapValidator(validate)


class BoxFields(ApiObject):
    return_boxes: bool = False
    """Whether the reply lists the answer's boxes and points, in the original picture's pixels or the page's points."""
    box_units: Annotated[
        Annotated[float, Field(ge=1, strict=True)] | Literal["processed_pixels", "original_pixels"] | None,
        _or_else("a number from 1 up, such as 1000, or 'processed_pixels' or 'original_pixels'"),
    ] = None
    """What the model's numbers count. A number is their value at the picture's far edge. Default: the family's."""
    box_image: Annotated[
        Annotated[int, Field(ge=0, strict=True)] | Literal["last"] | None, _or_else("an index from 0 up, or 'last'")
    ] = None
    """Which image the boxes are on, as an index into the reply's `media`. Default: the only one, if there is one."""

    @model_validator(mode="after")
    def _boxes_are_wanted(self) -> Self:
        for name in ("box_units", "box_image"):
            if getattr(self, name) is not None and not self.return_boxes:
                raise refusal(name, "It needs return_boxes to be true")
        return self


class BoxLister:
    """Gives the member `boxes` of each answer's reply, or no member if the request did not ask for it."""

    def __init__(self, asked: BoxFields, prepared: Prepared, service: Service) -> None:
        self._wanted, self._image = asked.return_boxes, asked.box_image
        self._units = asked.box_units or service.spec.vision.box_units
        self._prepared, self._tokenizer = prepared, service.tokenizer
        self._streamed: dict[int, Json] = {}
        if self._image is not None:  # a wrong index is refused now, before the answer is generated
            candidates([item.kind for item in Prompt(prepared.request, prepared.placeholders).media], self._image)

    def of(self, answer: Answer) -> Json:
        if not self._wanted:
            return {}
        media, thinks = self._prepared.media, self._prepared.request.output_shape.reasoning
        return {"boxes": list(map(vars, find_boxes(answer, self._tokenizer, media, self._units, self._image, thinks)))}

    def watching(self, batches: AsyncIterator[Events]) -> AsyncIterator[Events]:
        """The same batches. By the time that an answer's `Finish` comes out, `streamed` has its boxes."""
        return self._watch(batches) if self._wanted else batches

    def streamed(self, index: int = 0) -> Json:
        return self._streamed.get(index, {})

    async def _watch(self, batches: AsyncIterator[Events]) -> AsyncIterator[Events]:
        seen: dict[int, list[Event]] = defaultdict(list)
        async for index, events in batches:
            seen[index] += events
            if events and isinstance(events[-1], Finish):
                self._streamed[index] = await asyncio.to_thread(lambda own: self.of(collect(own)), seen.pop(index))
            yield index, events
