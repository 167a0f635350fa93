"""Requests of many sizes and rules, for a rank whose tensors have no memory."""

import random

import numpy as np

from engine.prompt.positions import mrope_positions
from engine.types import Image, Request, Sampling, Span
from tests.support.pretend_shards import NoText

RULES = [{}, {"temperature": 1, "top_p": 0.9}, {"repetition_penalty": 1.1, "top_logprobs": 2}, {"logit_bias": {3: 1}}]


def add_request(core, spec, name, text_tokens, grids=(), max_tokens=4, adapter=None, **rules):
    """A grid is (rows, columns), or those and a number of frames."""
    spans, length, side = [], 1, spec.vision.token_side
    for rows, columns, *frames in grids:
        pixels = np.zeros((*frames, rows * side, columns * side, 3), np.uint8)
        spans.append(Span(length, Image(f"{name} {length}", pixels, (rows, columns), adapter)))
        length += rows * columns + 1
    token_ids = np.random.default_rng(list(name.encode())).integers(0, 1000, length + text_tokens, dtype=np.int32)
    positions = mrope_positions(len(token_ids), spans, [0] * len(spans))
    sampling, points = Sampling(max_tokens, **rules), (len(token_ids) - 1,)
    request = Request(name, token_ids, positions, tuple(spans), sampling, adapter=adapter, branch_points=points)
    core.add(request, NoText())


def run_mixed_load(core, spec):
    """In bursts, so that batches of every size come about."""
    choose = random.Random(0)
    for burst, count in enumerate((1, 1, 2, 1, 5, 1, 17, 40, 3)):
        for i in range(count):
            sides = [(choose.randint(1, 30), choose.randint(1, 30), *choose.choice([(), (), (2,)]))]
            grids = sides if choose.random() < 0.4 else []
            text = choose.choice([0, 1, 15, 16, 33, 100, 300, 700])
            add_request(core, spec, f"{burst}.{i}", text, grids, choose.randint(1, 5), **choose.choice(RULES))
        while core.has_work:
            core.step()
