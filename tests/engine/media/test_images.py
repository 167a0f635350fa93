import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import permutations

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.PngImagePlugin
import pillow_heif
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from engine.errors import RequestError
from engine.media.base import MediaPolicy, Sizing
from engine.media.images import FORMATS, ImageFile
from tests.support.boxes import clap, imir, irot, with_picture_properties
from tests.support.chats import A, noise, png, saved


@pytest.fixture
def pixels(spec):
    return lambda file: ImageFile(file, spec.vision, "here").decode()[0].pixels


@given(width=st.integers(1, 900), height=st.integers(1, 900), max_pixels=st.integers(3136, 500_000))
def test_sizes_follow_transformers(spec, width, height, max_pixels):
    assume(max(width, height) <= 200 * min(width, height))
    file = ImageFile(saved(PIL.Image.new("1", (width, height))), spec.vision, "here", Sizing(max_pixels=max_pixels))
    [image] = file.decode()
    assert image.pixels.shape[:2] == smart_resize(height, width, 28, 3136, max_pixels)
    assert file.num_tokens == image.num_tokens


@pytest.mark.parametrize("format", FORMATS)
def test_formats(pixels, format):
    file = saved(noise(56, 84), format)
    assert np.array_equal(pixels(file), PIL.Image.open(io.BytesIO(file)).convert("RGB"))


# How an upright picture is stored under each orientation, from the EXIF standard's table of row 0 and column 0.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}


def exif_of(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def png_of(width, height, bits, colour, row, extra=b""):
    """For kinds that Pillow does not write."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0))
    return A[:8] + header + extra + chunk(b"IDAT", zlib.compress((b"\0" + row) * height)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG", "WEBP", "AVIF", "HEIF"])
def test_a_photo_is_turned_upright(spec, format):
    upright = np.kron([[0, 50], [100, 150], [200, 250]], np.ones((28, 28))).astype(np.uint8)[..., None].repeat(3, 2)
    for orientation, stored in STORED.items():
        data = saved(PIL.Image.fromarray(stored(upright)), format, exif=exif_of(orientation))
        file = ImageFile(data, spec.vision, "here")
        assert file.size == (56, 84)
        assert np.abs(file.decode()[0].pixels.astype(int) - upright).mean() < (1e-9 if format in ("PNG", "TIFF") else 3)


def test_a_tag_after_the_pixels_is_found_without_decoding(spec, monkeypatch):
    late = png(84, 56)[:-12] + chunk(b"eXIf", exif_of(6)[6:]) + chunk(b"IEND", b"")
    monkeypatch.setattr(PIL.PngImagePlugin.PngImageFile, "load", None)
    assert ImageFile(late, spec.vision, "here").size == (56, 84)


def test_damaged_tags_are_passed_over(pixels):
    assert np.array_equal(pixels(saved(noise(56, 84), exif=b"nonsense")), noise(56, 84))


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP"), ("RGBA", "AVIF"), ("RGBA", "HEIF")],
)
def test_partial_transparency(pixels, mode, format):
    file = saved(PIL.Image.new("RGBA", (56, 56), (100, 100, 100, 51)).convert(mode), format)
    assert np.abs(pixels(file) - (0.2 * 100 + 0.8 * 255)).max() <= 1


@pytest.mark.parametrize(
    ("bits", "colour", "row", "clear", "other"),
    [
        (2, 0, b"\x55" * 7 + b"\xaa" * 7, b"\0\1", 170),
        (4, 0, b"\x11" * 14 + b"\x22" * 14, b"\0\1", 34),
        (8, 0, b"\1" * 28 + b"\2" * 28, b"\0\1", 2),
        (16, 0, b"\1\2" * 28 + b"\2\2" * 28, b"\1\2", 2),
        (8, 2, b"\1" * 84 + b"\2" * 84, b"\0\1" * 3, 2),
        (16, 2, b"\1\2" * 84 + b"\2\2" * 84, b"\1\2" * 3, 2),
    ],
    ids=["grey 2", "grey 4", "grey 8", "grey 16", "colour 8", "colour 16"],
)
def test_one_transparent_colour(pixels, bits, colour, row, clear, other):
    shown = pixels(png_of(56, 56, bits, colour, row, chunk(b"tRNS", clear)))
    assert (shown[:, :28] == 255).all()
    assert (shown[:, 28:] == other).all()


@pytest.mark.parametrize(
    ("mode", "value", "format", "expected"),
    [
        ("1", 1, "TIFF", (255, 255, 255)),
        ("1", 0, "PNG", (0, 0, 0)),
        ("P", (10, 20, 30), "GIF", (10, 20, 30)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "TIFF", (255, 0, 0)),
        ("I;16B", 0x4040, "TIFF", (64, 64, 64)),
    ],
)
def test_modes_down_to_one_pixel(pixels, mode, value, format, expected):
    assert np.array_equal(pixels(saved(PIL.Image.new(mode, (1, 1), value), format)), np.full((56, 56, 3), expected))


def test_a_16_bit_scan_in_which_zero_is_white(pixels):
    file = saved(PIL.Image.new("I;16", (56, 56), 0x1010), "TIFF")
    black, white = (struct.pack("<HHIH", 262, 3, 1, meaning) for meaning in (1, 0))
    assert (pixels(file.replace(black, white)) == 255 - 16).all()


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "MPO"])
def test_the_first_of_several_frames(pixels, format):
    first, second = (PIL.Image.new("RGB", (56, 56), colour) for colour in ("red", "blue"))
    assert np.abs(pixels(saved(first, format, save_all=True, append_images=[second])) - [255, 0, 0]).max() < 4


def test_fast_decoding_is_asked_for(spec):
    photo = noise(30, 20).resize((900, 600))
    file, sizing = saved(photo, "JPEG", exif=exif_of(6)), Sizing(max_pixels=20_000)
    exact, fast = (
        ImageFile(file, spec.vision, "here", sizing, policy).decode()[0].pixels.astype(int)
        for policy in (None, MediaPolicy(fast_image_decoding=True))
    )
    assert np.array_equal(exact, PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))).resize((112, 168)))
    assert 0 < np.abs(exact - fast).mean() < 2


@given(
    width=st.integers(1, 3000), height=st.integers(1, 3000), ceiling=st.integers(784, 100_000), enlarge=st.booleans()
)
def test_rounding_never_passes_the_servers_limit(spec, width, height, ceiling, enlarge):
    assume(max(width, height) <= 200 * min(width, height))
    vision, sizing = replace(spec.vision, max_pixels=ceiling), Sizing(min_pixels=ceiling if enlarge else None)
    assert 0 < ImageFile(png_of(width, height, 1, 0, b""), vision, "here", sizing).num_tokens * 784 <= ceiling


def test_the_largest_file_is_past_pillows_own_limit(spec):
    assert ImageFile(png_of(16000, 16000, 8, 2, b""), spec.vision, "here").decoding_bytes < 2 * 2**30
    with pytest.raises(RequestError, match="--max-file-pixels"):
        ImageFile(png_of(60000, 60000, 8, 2, b""), spec.vision, "here")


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
    assert len({ImageFile(file, spec.vision, "here").decode()[0].key for file in files}) == 4


@pytest.mark.parametrize(
    ("file", "message"),
    [(b"", "not a picture"), (b"<html>", "not a picture"), (png(90, 90)[:900], "damaged"), (png(402, 2), "200 times")],
    ids=["empty", "html", "cut off", "thin"],
)
def test_bad_files(pixels, file, message):
    with pytest.raises(RequestError, match=f"at here .*{message}"):
        pixels(file)


def test_too_many_pixels_are_refused_from_the_header(spec):
    with pytest.raises(RequestError, match=r"90x90.*8000 \(--max-file-pixels"):
        ImageFile(png(90, 90)[:200], spec.vision, "here", policy=MediaPolicy(max_file_pixels=8000))


def test_the_checkpoints_filter_is_used(spec):
    file = ImageFile(png(90, 60), replace(spec.vision, resample=PIL.Image.Resampling.NEAREST), "here")
    assert np.array_equal(file.decode()[0].pixels, noise(90, 60).resize((84, 56), PIL.Image.Resampling.NEAREST))


def test_an_avif_is_cropped(spec):
    picture = PIL.Image.new("RGB", (112, 56), "blue")
    picture.paste("red", (28, 0, 84, 56))
    data = with_picture_properties(saved(picture, "AVIF", quality=100, subsampling="4:4:4"), clap(56, 56))
    file = ImageFile(data, spec.vision, "here")
    assert (file.size, file.num_tokens) == (pillow_heif.open_heif(data).size, 4)
    assert np.abs(file.decode()[0].pixels.astype(int) - [255, 0, 0]).max() < 4


@pytest.mark.parametrize("quarters", range(4))
@pytest.mark.parametrize("axis", range(2))
def test_a_crop_a_turn_and_a_mirror_in_any_order_are_those_of_libheif(pixels, quarters, axis):
    """libheif has no AV1 decoder here, so it is given the same grey picture and the same boxes in a HEIF."""
    picture = noise(128, 96).convert("L")
    avif, heif = saved(picture, "AVIF", quality=100), saved(picture, "HEIF", quality=-1)
    for added in permutations([clap(56, 84, 9, -4), irot(quarters), imir(axis)]):
        expected = PIL.Image.open(io.BytesIO(same := with_picture_properties(heif, *added))).convert("RGB")
        assert np.array_equal(pixels(with_picture_properties(avif, *added)), expected)
        assert np.array_equal(pixels(same), expected)


def test_a_crop_does_not_hide_the_memory_that_decoding_takes(spec):
    whole = saved(noise(448, 448), "AVIF")
    cropped = ImageFile(with_picture_properties(whole, clap(28, 28)), spec.vision, "here")
    assert cropped.reading_bytes >= ImageFile(whole, spec.vision, "here").reading_bytes


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("error")
def test_pillows_own_limit_neither_applies_nor_changes(pixels, monkeypatch, format):
    file = saved(noise(56, 56), format)
    file = with_picture_properties(file, clap(56, 28)) if format == "AVIF" else file
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100)
    pixels(file)
    assert PIL.Image.MAX_IMAGE_PIXELS == 100
    with pytest.raises(PIL.Image.DecompressionBombError):
        PIL.Image.open(io.BytesIO(file))


def test_each_thread_keeps_its_own_limit_while_another_reads(spec):
    large = png_of(16000, 16000, 1, 0, b"")
    with ImageFile(A, spec.vision, "here", policy=MediaPolicy(max_file_pixels=10**9)).reading():
        assert PIL.Image.open(io.BytesIO(large)).size == (16000, 16000)
        with ThreadPoolExecutor(1) as other:
            host = other.submit(PIL.Image.open, io.BytesIO(large))
            strict = other.submit(ImageFile, large, spec.vision, "here", policy=MediaPolicy(max_file_pixels=10**8))
    assert isinstance(host.exception(), PIL.Image.DecompressionBombError)
    assert "limit is 100000000 (--max-file-pixels)" in str(strict.exception())


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_needs_no_end_marker_but_all_of_its_pixels(pixels, progressive):
    jpeg = saved(noise(112, 84), "JPEG", progressive=progressive)
    assert np.array_equal(pixels(jpeg[:-2]), pixels(jpeg))
    with pytest.raises(RequestError, match="truncated"):
        pixels(jpeg[: len(jpeg) * 3 // 4])
