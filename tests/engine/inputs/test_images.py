import io

import numpy as np
import PIL.Image
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from engine.errors import RequestError
from engine.inputs import images
from engine.inputs.images import FORMATS, ImageFile
from tests.support.chats import noise, png, saved


@pytest.fixture
def pixels(spec):
    return lambda file: ImageFile(file, spec.vision, "here").decode().pixels


@given(width=st.integers(1, 900), height=st.integers(1, 900), max_pixels=st.integers(3136, 500_000))
def test_sizes_follow_transformers(spec, width, height, max_pixels):
    assume(max(width, height) <= 200 * min(width, height))
    file = ImageFile(saved(PIL.Image.new("1", (width, height))), spec.vision, "here", max_pixels)
    image = file.decode()
    assert image.pixels.shape[:2] == smart_resize(height, width, 28, 3136, max_pixels)
    assert file.num_tokens == image.num_tokens


@pytest.mark.parametrize("format", FORMATS)
def test_formats(pixels, format):
    file = saved(noise(56, 84), format)
    assert np.array_equal(pixels(file), PIL.Image.open(io.BytesIO(file)).convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_a_photo_is_turned_upright(pixels, format):
    upright, exif = noise(56, 84), PIL.Image.Exif()
    exif[0x0112] = 6  # a viewer turns the stored picture clockwise
    assert np.array_equal(pixels(saved(upright.rotate(90, expand=True), format, exif=exif)), upright)


def test_transparency_is_shown_on_white(pixels):
    hidden = noise(56, 56)
    hidden.putalpha(0)
    assert (pixels(saved(hidden)) == 255).all()
    assert (pixels(saved(PIL.Image.new("P", (56, 56), 0), transparency=0)) == 255).all()


def test_16_bit_scans_are_scaled(pixels):
    grey = np.asarray(noise(56, 56))[..., 0]
    assert np.array_equal(pixels(saved(PIL.Image.fromarray(grey.astype(np.uint16) * 257)))[..., 0], grey)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_32_bit_values_are_refused_and_not_clipped(pixels, mode):
    with pytest.raises(RequestError, match="32-bit"):
        pixels(saved(PIL.Image.new(mode, (56, 56)), "TIFF"))


def test_the_key_covers_pixels_and_shape(spec):
    files = [png(56, 84, 1), png(56, 84, 2), *(saved(PIL.Image.new("RGB", size)) for size in [(56, 84), (84, 56)])]
    assert len({ImageFile(file, spec.vision, "here").decode().key for file in files}) == 4


@pytest.mark.parametrize(
    ("file", "message"),
    [(b"", "not a picture"), (b"<html>", "not a picture"), (png(90, 90)[:900], "damaged"), (png(402, 2), "200 times")],
    ids=["empty", "html", "cut off", "thin"],
)
def test_bad_files(pixels, file, message):
    with pytest.raises(RequestError, match=f"at here .*{message}"):
        pixels(file)


def test_too_many_pixels_are_refused_from_the_header(spec, monkeypatch):
    monkeypatch.setattr(images, "MAX_FILE_PIXELS", 8000)
    with pytest.raises(RequestError, match=r"90x90.*8000"):
        ImageFile(png(90, 90)[:200], spec.vision, "here")
