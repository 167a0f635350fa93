"""Seeded requests: Poisson arrivals of chats and of questions about images, at rates that change."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Shape = Callable[[np.random.Generator, int], tuple[Array, Array]]

ARRIVAL, PROMPT, VISION, ANSWER = range(4)  # the rows of an array of requests; all but the first are in tokens
CHATS_PER_SECOND, IMAGES_PER_SECOND = 5.5, 1.6  # about what saturates one replica


def _day(seconds: int, peak_at: float) -> Array:
    """From 0 at night to 1, with the whole run as the day."""
    return (1 + np.cos(2 * np.pi * (np.arange(seconds) / seconds - peak_at))) / 2


def _bursts(rng: np.random.Generator, seconds: int) -> Array:
    """About 1 during a burst. One starts in every 30 minutes, rises within 2 minutes and lasts for 3 to 10."""
    level = np.zeros(seconds)
    for period in range(0, seconds, 1800):
        start, rise, length, height = rng.uniform([period, 20, 180, 0.5], [period + 1200, 120, 600, 1.0])
        level += np.interp(np.arange(seconds), start + np.cumsum([0, rise, length, rise]), [0, height, height, 0])
    return level


def _bursty(rng: np.random.Generator, seconds: int) -> tuple[Array, Array]:
    level = 0.15 + 0.25 * _bursts(rng, seconds)
    return 0.7 * level, 0.3 * level


def _daily(rng: np.random.Generator, seconds: int) -> tuple[Array, Array]:
    level = 0.08 + 0.42 * _day(seconds, rng.uniform(0.45, 0.65))
    return 0.7 * level, 0.3 * level


def _image_heavy(rng: np.random.Generator, seconds: int) -> tuple[Array, Array]:
    return np.full(seconds, 0.02), 0.15 + 0.15 * _day(seconds, rng.uniform(0.45, 0.65)) + 0.1 * _bursts(rng, seconds)


def _mixed(rng: np.random.Generator, seconds: int) -> tuple[Array, Array]:
    chats = 0.03 + 0.3 * _day(seconds, rng.uniform(0.3, 0.4)) + 0.1 * _bursts(rng, seconds)
    return chats, 0.02 + 0.25 * _day(seconds, rng.uniform(0.75, 0.85)) ** 2 + 0.1 * _bursts(rng, seconds)


# Each gives, for every second, the share of the largest fleet that chats and that images would saturate.
SHAPES: dict[str, Shape] = {"bursty": _bursty, "daily": _daily, "image-heavy": _image_heavy, "mixed": _mixed}


def arrivals(shape: str, most_replicas: int, seconds: int, seed: int) -> Iterator[Array]:
    """Each second's requests, as the columns of an array, in order of arrival."""
    rng = np.random.default_rng(seed)
    chats, images = SHAPES[shape](rng, seconds)
    image_rates = images * IMAGES_PER_SECOND * most_replicas
    rates = chats * CHATS_PER_SECOND * most_replicas + image_rates
    for second, count in enumerate(rng.poisson(rates)):
        has_images = rng.random(count) * rates[second] < image_rates[second]
        text, pictures, answer = np.exp(rng.standard_normal((3, count)) * [[1.0], [0.8], [0.7]])
        vision = has_images * np.minimum(1400 * pictures, 16000)
        prompt = vision + np.clip(np.where(has_images, 60, 250) * text, 20, 8000)
        answer = np.minimum(np.where(has_images, 50, 240) * answer, 2000)
        yield np.stack([second + np.sort(rng.random(count)), np.ceil(prompt), np.ceil(vision), np.ceil(answer)])
