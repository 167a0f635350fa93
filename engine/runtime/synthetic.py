"""Made-up steps for warm-up, profiling and graph capture, all of which come before any request."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from engine.checkpoint.spec import VisionSpec
from engine.types import (
    DISCARDED,
    FRESH,
    SCRATCH_PAGE,
    Image,
    Limits,
    NewPages,
    NewRequest,
    Placement,
    Sampling,
    StepPlan,
    pages_for,
)

COSTLIEST_SAMPLING = Sampling(max_tokens=1, temperature=1.0, top_p=0.9, repetition_penalty=1.1, top_logprobs=20)


def synthetic_plan(lengths: list[int], limits: Limits, images: Sequence[Image] = (), vocab_size: int = 1) -> StepPlan:
    """Plan one new sequence for each length, all on the scratch page. The first begins with the first image.

    The tokens vary, so that they reach many experts. If request indices run out, chunks share them, as drafts do.
    """
    token_ids = np.random.default_rng(0).integers(0, vocab_size, sum(lengths), dtype=np.int32)
    first = list(enumerate(lengths[: limits.max_batch_size]))
    return StepPlan(
        admitted=[NewRequest(f"synthetic-{i}", COSTLIEST_SAMPLING, np.zeros(n, np.int32), [], i) for i, n in first],
        encode_images=list(images),
        new_pages=[NewPages(i, 0, [SCRATCH_PAGE] * pages_for(n, limits.page_size)) for i, n in first],
        chunks=np.array([(i % len(first), 0, length, True) for i, length in enumerate(lengths)], np.int32),
        token_ids=token_ids,
        positions=np.zeros((len(token_ids), 3), dtype=np.int32),
        placements=[Placement(image.key, 0, 0, min(lengths[0], image.num_tokens)) for image in images[:1]],
    )


def probe_plans(limits: Limits, vocab_size: int) -> tuple[StepPlan, Callable[[int, bool], StepPlan]]:
    """Returns a prompt longer than a page, and a function that plans a step to recompute some of its tokens.

    That step consists of decodes, or with `prefill` of one chunk of several tokens.
    """
    length = min(limits.page_size + 4, limits.max_total_tokens)
    random, pages = np.random.default_rng(0), [NewPages(0, 0, [SCRATCH_PAGE + 1, SCRATCH_PAGE + 2][: limits.num_pages])]
    token_ids = random.integers(0, vocab_size, length, dtype=np.int32)
    positions = random.integers(1, 100, (length, 3), dtype=np.int32)

    def again(tokens: int, prefill: bool) -> StepPlan:
        if prefill:
            count = min(length, tokens - 1)
            chunks = [(0, length - count, count, True)]
        else:
            chunks = [(0, length - 1 - 3 * row % length, 1, True) for row in range(tokens)]
        indices = [index for _, start, count, _ in chunks for index in range(start, start + count)]
        plan = StepPlan(chunks=np.array(chunks, np.int32), token_ids=token_ids[indices], positions=positions[indices])
        plan.states = np.array([(0, DISCARDED)] * len(chunks), np.int32)  # each reads the state that the prompt left
        return plan

    whole, request = np.array([(0, 0, length, False)], np.int32), NewRequest("probe", Sampling(1), token_ids, [])
    prompt = StepPlan(admitted=[request], new_pages=pages, chunks=whole, token_ids=token_ids, positions=positions)
    prompt.states = np.array([(FRESH, 0)], np.int32)
    return prompt, again


def clean_up(plan: StepPlan) -> StepPlan:
    """The step that frees whatever `plan` left on the shards."""
    return StepPlan(
        released=[new.request_id for new in plan.admitted], free_images=[image.key for image in plan.encode_images]
    )


def blank_image(tokens: int, spec: VisionSpec) -> Image:
    """An image of at least `tokens` tokens. A power of two is met exactly, since kernels are tuned for those."""
    rows = 1 << (tokens.bit_length() - 1) // 2
    columns = math.ceil(tokens / rows)
    pixels = np.zeros((rows * spec.token_side, columns * spec.token_side, 3), dtype=np.uint8)
    return Image("synthetic", pixels, (rows, columns))
