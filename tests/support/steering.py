"""Random weights that want to write a given text. Unlike a script, this leaves a grammar free to overrule them."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def wanting(engine, text):
    """Each answer's n-th token is that of `text` wherever it is allowed, and then the answer ends as soon as it may."""
    sampler = engine.ranks.runners[0].sampler
    *script, end = engine.tokenizer.encode(text + "<|im_end|>")
    sample = sampler.sample

    def steered(kernel, logits, chunks, drafts):
        for row, (request_index, start, length, _) in enumerate(chunks.tolist()):
            position = start + length - sampler._states[request_index].prompt_length
            logits[row, script[position] if position < len(script) else end] += 1000
        return sample(kernel, logits, chunks, drafts)

    with mock.patch.object(sampler, "sample", steered):
        yield
