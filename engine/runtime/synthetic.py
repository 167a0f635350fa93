"""Made-up steps for warm-up, profiling and graph capture, all of which come before any request."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from engine.checkpoint.spec import VisionSpec
from engine.types import SCRATCH_PAGE, Admission, Image, Limits, NewPages, Placement, Sampling, StepPlan, pages_for

_COSTLIEST_SAMPLING = Sampling(max_tokens=1, temperature=1.0, top_p=0.9, repetition_penalty=1.1, top_logprobs=20)


def synthetic_plan(lengths: list[int], page_size: int, images: Sequence[Image] = ()) -> StepPlan:
    """One new sequence for each length, all on the scratch page. The first one begins with the first image."""
    token_ids, seats = np.zeros(sum(lengths), dtype=np.int32), range(len(lengths))
    return StepPlan(
        admitted=[Admission(f"synthetic-{seat}", _COSTLIEST_SAMPLING, token_ids[:1], [], seat) for seat in seats],
        encode_images=list(images),
        new_pages=[NewPages(seat, 0, [SCRATCH_PAGE] * pages_for(lengths[seat], page_size)) for seat in seats],
        chunks=np.array([(seat, 0, lengths[seat], True) for seat in seats], np.int32),
        token_ids=token_ids,
        positions=np.zeros((len(token_ids), 3), dtype=np.int32),
        placements=[Placement(image.key, 0, 0, min(lengths[0], image.num_tokens)) for image in images[:1]],
    )


def probe_plans(limits: Limits, vocab_size: int) -> tuple[StepPlan, Callable[[int], StepPlan]]:
    """A prompt of over a page, and for any batch size a decode step whose rows each redo one of its tokens."""
    length = min(limits.page_size + 4, limits.max_total_tokens)
    random, pages = np.random.default_rng(0), [NewPages(0, 0, [SCRATCH_PAGE + 1, SCRATCH_PAGE + 2][: limits.num_pages])]
    token_ids = random.integers(0, vocab_size, length, dtype=np.int32)
    positions = random.integers(1, 100, (length, 3), dtype=np.int32)

    def decode(size: int) -> StepPlan:
        indices = [length - 1 - 3 * row % length for row in range(size)]
        chunks = np.array([(0, index, 1, False) for index in indices], np.int32)
        return StepPlan(new_pages=pages, chunks=chunks, token_ids=token_ids[indices], positions=positions[indices])

    whole = np.array([(0, 0, length, False)], np.int32)
    return StepPlan(new_pages=pages, chunks=whole, token_ids=token_ids, positions=positions), decode


def clean_up(plan: StepPlan) -> StepPlan:
    """The step that frees whatever `plan` left on the shards."""
    return StepPlan(
        released=[new.request_id for new in plan.admitted], free_images=[image.key for image in plan.encode_images]
    )


def blank_image(tokens: int, spec: VisionSpec) -> Image:
    """A nearly square image of at least `tokens` tokens."""
    rows = math.isqrt(tokens)
    columns = math.ceil(tokens / rows)
    pixels = np.zeros((rows * spec.token_side, columns * spec.token_side, 3), dtype=np.uint8)
    return Image("synthetic", pixels, (rows, columns))
