"""Seeded drawings of coloured shapes, and questions that only the drawing can answer.

A scene holds one to four shapes, each of another colour and in a quarter of its own.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw

KINDS = ("colour", "shape", "count", "place", "which")
SHAPES = ("circle", "square", "triangle")
PLACES = ("top left", "top right", "bottom left", "bottom right")
COLOURS = {
    "red": (215, 35, 35),
    "orange": (235, 130, 25),
    "yellow": (230, 210, 25),
    "green": (35, 160, 60),
    "blue": (35, 80, 215),
    "purple": (145, 45, 180),
}
SIDE = 224

_NUMBERS = ("no", "one", "two", "three", "four")
_MARGIN = 4
_SHADE = 20

RGB = tuple[int, ...]


@dataclass(frozen=True)
class Figure:
    shape: str
    colour: str
    place: str
    box: tuple[int, int, int, int]
    fill: RGB

    @property
    def name(self) -> str:
        return f"{self.colour} {self.shape}"


@dataclass(frozen=True)
class Scene:
    background: RGB
    figures: tuple[Figure, ...]


@dataclass(frozen=True)
class Example:
    kind: str
    images: list[Image.Image]
    question: str
    answer: str


def random_scene(rng: random.Random) -> Scene:
    count, half = rng.randint(1, len(PLACES)), SIDE // 2
    figures = []
    for place, colour in zip(rng.sample(PLACES, count), rng.sample(list(COLOURS), count), strict=True):
        size = rng.randint(60, 96)
        row, column = divmod(PLACES.index(place), 2)
        x, y = (half * n + rng.randint(_MARGIN, half - _MARGIN - size) for n in (column, row))
        fill = tuple(channel + rng.randint(-_SHADE, _SHADE) for channel in COLOURS[colour])
        figures.append(Figure(rng.choice(SHAPES), colour, place, (x, y, x + size - 1, y + size - 1), fill))
    grey = rng.randint(205, 255)
    return Scene(tuple(min(255, grey + rng.randint(-12, 12)) for _ in range(3)), tuple(figures))


def render(scene: Scene) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), scene.background)
    pen = ImageDraw.Draw(image)
    for figure in scene.figures:
        left, top, right, bottom = figure.box
        if figure.shape == "circle":
            pen.ellipse(figure.box, figure.fill)
        elif figure.shape == "square":
            pen.rectangle(figure.box, figure.fill)
        else:
            pen.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], figure.fill)
    return image


def image_count(kind: str) -> int:
    return 2 if kind == "which" else 1


def ask(rng: random.Random, kind: str, scenes: Sequence[Scene]) -> tuple[str, str] | None:
    """A question and its answer, or None where these scenes allow no question of that kind with one answer."""
    figures = scenes[0].figures
    shapes = [figure.shape for figure in figures]

    if kind == "colour":
        alone = [figure for figure in figures if shapes.count(figure.shape) == 1]
        if not alone:
            return None
        figure = rng.choice(alone)
        forms = ["What colour is the {}?", "What color is the {}?", "Tell me the colour of the {}."]
        return rng.choice(forms).format(figure.shape), f"The {figure.shape} is {figure.colour}."

    if kind == "shape":
        figure = rng.choice(figures)
        forms = ["What shape is the {} object?", "Which shape is {}?", "Name the {} shape."]
        return rng.choice(forms).format(figure.colour), f"The {figure.colour} shape is a {figure.shape}."

    if kind == "count":
        noun = rng.choice(["shape", rng.choice(SHAPES)])
        count = len(figures) if noun == "shape" else shapes.count(noun)
        forms = ["How many {}s are there?", "How many {}s do you see?", "Count the {}s."]
        answer = f"There is one {noun}." if count == 1 else f"There are {_NUMBERS[count]} {noun}s."
        return rng.choice(forms).format(noun), answer

    if kind == "place":
        figure = rng.choice(figures)
        forms = ["Where is the {}?", "In which corner is the {}?", "Find the {}."]
        return rng.choice(forms).format(figure.name), f"The {figure.name} is at the {figure.place}."

    if kind == "which":
        first, second = ({figure.name for figure in scene.figures} for scene in scenes)
        if first <= second or second <= first:
            return None
        ordinal, names = rng.choice([("first", first - second), ("second", second - first)])
        name = rng.choice(sorted(names))
        forms = ["Which image has the {}?", "Which picture shows the {}?", "Is the {} in the first or second image?"]
        return rng.choice(forms).format(name), f"The {name} is in the {ordinal} image."

    raise ValueError(f"unknown kind {kind!r}: choose from {', '.join(KINDS)}")


def draw_example(rng: random.Random, kind: str) -> Example:
    while True:
        scenes = [random_scene(rng) for _ in range(image_count(kind))]
        if asked := ask(rng, kind, scenes):
            return Example(kind, [render(scene) for scene in scenes], *asked)


def unseen_examples(count: int, seed: int = 0) -> list[Example]:
    """Examples of each kind in turn. Whatever the seed, they come from a stream that training never draws from."""
    rng = random.Random(f"unseen {seed}")
    return [draw_example(rng, KINDS[n % len(KINDS)]) for n in range(count)]
