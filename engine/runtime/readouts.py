"""What is read from a prompt's hidden states, other than a next token: vectors, scores or log-probabilities."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from engine.checkpoint.layout import EMBEDDING, OUTPUT_HEAD
from engine.checkpoint.quant.weight import QuantizedWeight
from engine.checkpoint.spec import ModelSpec, Pooling
from engine.errors import SetupError
from engine.kernels.transfer import upload
from engine.layers.linear import RowAdapters
from engine.layers.loader import Loader
from engine.model.text import TextDecoder
from engine.tokenizer import Tokenizer
from engine.types import Readout


class Pooler:
    """Turns hidden states into a retrieval model's output. Every rank has the same states, so rank 0 does it alone."""

    def __init__(self, load: Loader, spec: ModelSpec, pooling: Pooling, folder: Path) -> None:
        self._projection = load.column_parallel((pooling.projection, None), exact=True) if pooling.projection else None
        self._yes_minus_no = None
        if pooling.task == "rerank" and not self._projection:
            self._yes_minus_no = _yes_minus_no(load, spec, Tokenizer(folder)).to(load.precision.device)

    def __call__(self, hidden: Tensor, adapters: RowAdapters) -> Tensor:
        """[rows, size] in float32. Vectors are not normalized yet, and a score is a logit."""
        if self._yes_minus_no is not None:
            return hidden.float() @ self._yes_minus_no.T
        return (self._projection(hidden, adapters) if self._projection else hidden).to(torch.float32, copy=True)


def _yes_minus_no(load: Loader, spec: ModelSpec, tokenizer: Tokenizer) -> Tensor:
    """A reranker needs only two rows of the output head. Their logits in 16 bits would round the difference away."""
    untied = f"{OUTPUT_HEAD}.weight" in load.weights
    if not (untied or spec.text.tied_embeddings):
        raise SetupError(f"--task rerank needs {OUTPUT_HEAD}.weight, which the checkpoint lacks. Try --task embed.")

    def row(word: str) -> Tensor:
        if (token_id := tokenizer.backend.token_to_id(word)) is None:
            raise SetupError(f"--task rerank scores the token {word!r}, which the checkpoint's tokenizer lacks.")
        matrix = load.weights.matrix(OUTPUT_HEAD if untied else EMBEDDING, range(token_id, token_id + 1), exact=True)
        return matrix.dense() if isinstance(matrix, QuantizedWeight) else matrix.float()

    return row("yes") - row("no")


def prompt_logprobs(decoder: TextDecoder, hidden: Tensor, readout: Readout, rows_at_once: int) -> Tensor | None:
    """The rows of `engine.output.readouts.prompt_logprobs`, on rank 0. Every rank must call it.

    Only `rows_at_once` rows of logits exist at a time, since a whole chunk's would take gigabytes.
    """
    blocks, next_ids = [], upload(np.array(readout.next_ids, np.int64)[:, None], hidden.device)
    for rows, targets in zip(hidden.split(rows_at_once), next_ids.split(rows_at_once), strict=True):
        if (logits := decoder.logits(rows)) is not None:
            logprobs = logits.float().log_softmax(dim=1)
            chosen, top = logprobs.gather(1, targets), logprobs.topk(readout.top_logprobs)
            rank = logprobs.ge_(chosen).sum(dim=1, keepdim=True)  # in place, to spare another copy
            blocks.append(torch.cat([chosen, rank, top.indices.float(), top.values], dim=1))
    return torch.cat(blocks) if blocks else None
