"""Unpacks `Output.readout`, which travels as plain bytes: rows of float32, one for each token that was read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.checkpoint.spec import ModelSpec
from engine.types import Output, Request

Vectors = NDArray[np.float32]


class PromptLogprob(NamedTuple):
    token_id: int
    logprob: float
    rank: int  # from 1, for the likeliest token
    top_logprobs: list[tuple[int, float]]  # the likeliest tokens in its place


def prompt_logprobs(request: Request, last: Output) -> list[PromptLogprob]:
    """One for each token of the prompt but the first, which nothing predicts."""
    top = request.sampling.prompt_logprobs or 0
    rows = np.frombuffer(last.readout or b"", np.float32).reshape(-1, 2 + 2 * top).tolist()
    return [
        PromptLogprob(token_id, row[0], int(row[1]), list(zip(map(int, row[2 : 2 + top]), row[2 + top :], strict=True)))
        for token_id, row in zip(request.token_ids[1:].tolist(), rows, strict=True)
    ]


def pooled(spec: ModelSpec, last: Output, dimensions: int | None = None, activation: bool = True) -> Vectors:
    """[rows, size]: one row, or with token-embed one for each token of the prompt.

    With `activation`, a vector has unit length after it is cut to `dimensions`, and a score is a probability.
    """
    rows = np.frombuffer(last.readout or b"", np.float32).reshape(-1, spec.pooled_size)[:, :dimensions]
    if not activation:
        return rows
    if spec.task == "rerank":
        return np.exp(-np.logaddexp(0, -rows))  # a sigmoid that cannot overflow
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def similarity(query: Vectors, document: Vectors) -> float:
    """MaxSim: each of the query's vectors counts its best match. For two single vectors, that is their cosine."""
    blocks = np.array_split(query, len(query) // 256 + 1)  # so that memory grows only with the document's length
    return sum(float((block @ document.T).max(axis=1).sum()) for block in blocks)
