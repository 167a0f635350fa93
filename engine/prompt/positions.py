"""The time, row and column of each of a prompt's tokens."""

from collections.abc import Sequence

import numpy as np

from engine.media.base import Media
from engine.types import IntArray, Span


def span_times(item: Media) -> list[int]:
    """How many positions each span comes after the first one of its run."""
    spec, steps = item.spec, np.arange(item.num_spans)
    if spec.timestamps:
        return [0] * item.num_spans
    if spec.positions_per_second is None:
        return steps.tolist()
    interval = np.float32(spec.positions_per_second) * np.float32(item.seconds_per_span)  # transformers' rounding
    return (steps.astype(np.float32) * interval).astype(int).tolist()


def mrope_positions(length: int, spans: Sequence[Span], times: Sequence[int]) -> IntArray:
    """[length, 3]. Text advances on all axes. A span's tokens share a time, and take their row and column.

    Spans that touch are one clip, and share their rows and columns.
    """
    positions = np.empty((length, 3), dtype=np.int32)
    index = position = origin = 0
    for span, time in zip(spans, times, strict=True):
        if span.start > index:
            positions[index : span.start] = np.arange(position, position + span.start - index)[:, None]
            origin = position + span.start - index
        cells = np.indices((1, *span.image.grid)).reshape(3, -1).T
        positions[span.start : span.end] = cells + np.array([origin + time, origin, origin])
        index, position = span.end, origin + max(time + 1, *span.image.grid)
    positions[index:] = np.arange(position, position + length - index)[:, None]
    return positions


def text_positions(length: int) -> IntArray:
    """Positions that count up on all three axes, whatever the tokens are."""
    return np.arange(length, dtype=np.int32).repeat(3).reshape(-1, 3)
