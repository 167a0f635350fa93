"""Finding the part of a request that made a chat template raise, since the template's own error does not say."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.errors import RequestError
from engine.tokenizer import TemplateRefusal

Turn = dict[str, Any]
QUESTION: Turn = {"role": "user", "content": "Hi"}


def blame(
    reason: str,
    render: Callable[[list[Turn], Mapping[str, Any]], str],
    turns: Sequence[Turn],
    places: Sequence[str],
    variables: Mapping[str, Any],
    is_question: Callable[[Turn], bool],
) -> RequestError:
    """Renders parts of the chat until one is refused for the same `reason`. Together they are about twice its size."""

    def refuses(some: list[Turn], given: Mapping[str, Any]) -> bool:
        try:
            render(some if any(map(is_question, some)) else [*some, QUESTION], given)
        except TemplateRefusal as refusal:
            return refusal.reason == reason
        return False

    def error(what: str, where: str) -> RequestError:
        return RequestError(f"The model's chat template refused {what}: {reason}", where)

    if refuses([], variables):
        for name in variables:
            if not refuses([], {other: value for other, value in variables.items() if other != name}):
                return error(name, name)
        return error("the messages", "messages")
    if not refuses(list(turns), variables):  # it lacks a question, or its last message cannot be continued
        return error(f"a chat that ends with {places[-1]}", places[-1])
    low, high = 0, len(turns)  # the first turn at fault is in this range
    while high - low > 1:
        middle = (low + high) // 2
        # A template may treat the first turn apart, compare neighbours, or want the roles to alternate.
        start = max(1, low - 1 - low % 2)
        low, high = (low, middle) if refuses([turns[0], *turns[start:middle]], variables) else (middle, high)
    return error(places[low], places[low])
