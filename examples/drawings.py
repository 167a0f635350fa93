"""Files for the examples to ask about when they are given none."""

import tempfile
from pathlib import Path

import av
from PIL import Image, ImageDraw

SIDE = 224
RED, GREEN, BLUE, YELLOW = (215, 35, 35), (35, 160, 60), (35, 80, 215), (230, 210, 25)


def three_shapes() -> Path:
    image, pen = _blank()
    pen.rectangle((18, 18, 96, 96), BLUE)
    pen.ellipse((126, 19, 208, 101), RED)
    pen.polygon([(125, 209), (209, 209), (167, 125)], GREEN)
    image.save(path := _new_file("three-shapes.png", "a blue square, a red circle and a green triangle"))
    return path


def one_shape() -> Path:
    image, pen = _blank()
    pen.rectangle((16, 126, 98, 208), YELLOW)
    image.save(path := _new_file("one-shape.png", "a yellow square"))
    return path


def moving_circle() -> Path:
    path = _new_file("moving-circle.mp4", "a red circle that moves from left to right")
    with av.open(str(path), "w") as file:
        stream = file.add_stream("h264", rate=10, width=SIDE, height=SIDE)
        for left in range(10, 130, 6):
            image, pen = _blank()
            pen.ellipse((left, 16, left + 80, 96), RED)
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())
    return path


def _blank() -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (SIDE, SIDE), (240, 240, 240))
    return image, ImageDraw.Draw(image)


def _new_file(name: str, subject: str) -> Path:
    path = Path(tempfile.mkdtemp(prefix="qwen2vl-example-"), name)
    print(f"Drawing {subject}: {path}")
    return path
