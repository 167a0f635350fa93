import random
import re
from collections import Counter, defaultdict

import numpy as np
import pytest

from scripts.demo_model.scenes import COLOURS, KINDS, SIDE, draw_example, unseen_examples

HALF = SIDE // 2
CORNERS = {"top left": (0, 0), "top right": (0, HALF), "bottom left": (HALF, 0), "bottom right": (HALF, HALF)}
SHARE_OF_BOX = {"square": 1.0, "circle": np.pi / 4, "triangle": 0.5}


def read(image):
    """The (colour, shape, place) of each figure, from the pixels alone."""
    pixels, found = np.asarray(image).astype(int), []
    for place, (top, left) in CORNERS.items():
        quarter = pixels[top : top + HALF, left : left + HALF]
        ink = (quarter != pixels[0, 0]).any(-1)
        if ink.any():
            share = ink.sum() / (ink.any(0).sum() * ink.any(1).sum())
            shape = min(SHARE_OF_BOX, key=lambda name: abs(SHARE_OF_BOX[name] - share))
            colour = min(COLOURS, key=lambda name: np.abs(quarter[ink][0] - COLOURS[name]).max())
            found.append((colour, shape, place))
    return found


def true_answers(example):
    words = set(re.findall(r"\w+", example.question))
    figures = read(example.images[0])
    match example.kind:
        case "colour":
            return [f"The {s} is {c}." for c, s, _ in figures if s in words]
        case "shape":
            return [f"The {c} shape is a {s}." for c, s, _ in figures if c in words]
        case "place":
            return [f"The {c} {s} is at the {p}." for c, s, p in figures if {c, s} <= words]
        case "count":
            (noun,) = (noun for noun in ["shape", *SHARE_OF_BOX] if noun + "s" in words)
            n = sum(noun in ("shape", s) for _, s, _ in figures)
            return [f"There {['are no', 'is one', 'are two', 'are three', 'are four'][n]} {noun}{'s' * (n != 1)}."]
        case "which":
            return [
                f"The {c} {s} is in the {ordinal} image."
                for ordinal, image in zip(["first", "second"], example.images, strict=True)
                for c, s, _ in read(image)
                if {c, s} <= words
            ]


@pytest.mark.parametrize("kind", KINDS)
def test_the_answer_is_the_only_one_that_the_pixels_allow(kind):
    rng = random.Random(0)
    for _ in range(60):
        example = draw_example(rng, kind)
        assert true_answers(example) == [example.answer]


@pytest.mark.parametrize("kind", KINDS)
def test_the_question_alone_does_not_give_the_answer(kind):
    rng, answers = random.Random(0), defaultdict(Counter)
    for _ in range(1000):
        example = draw_example(rng, kind)
        answers[example.question][example.answer] += 1
    assert sum(max(counts.values()) for counts in answers.values()) < 700


def test_a_seed_fixes_the_examples():
    assert unseen_examples(10, seed=1) == unseen_examples(10, seed=1)


def test_pictures_repeat_neither_within_a_seed_nor_across_seeds():
    pictures = [image.tobytes() for seed in (0, 1) for e in unseen_examples(50, seed) for image in e.images]
    assert len(set(pictures)) == len(pictures)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="unknown kind 'size'"):
        draw_example(random.Random(0), "size")
