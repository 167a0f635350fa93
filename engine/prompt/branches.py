"""Where later prompts are likely to part from this one. A model with recurrent layers takes its snapshots there."""

import numpy as np

from engine.prompt.render import Placeholder
from engine.types import IntArray


def branch_points(
    token_ids: IntArray, placeholders: list[tuple[int, Placeholder]], turn_id: int | None, opens_turn: bool
) -> tuple[int, ...]:
    """Returns token indices: after the system prompt, after each image or video, and before the generation prompt.

    Templates remove the generation prompt's `<think>` from earlier turns, so the chat's next turn parts before it.
    """
    turns, last = np.flatnonzero(token_ids == turn_id).tolist(), len(token_ids) - 1
    media = [start + each.num_tokens for start, each in placeholders if each.spans.stop == each.item.num_spans]
    points = [*turns[1:2], *media, turns[-1] if opens_turn and turns else last]
    return tuple(sorted({min(point, last) for point in points}))  # the last token is always computed, for its logits
