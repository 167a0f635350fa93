import base64

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.support.api import local_api
from tests.support.chats import A, data_url, image_part, noise, png, saved
from tests.support.videos import refusal, seen, send

PHOTO = data_url(png(300, 200))


def test_every_spelling_gives_the_same_pixels(api, pictures):
    host, asked = pictures
    before = len(asked)
    spans = seen(
        api,
        image_part("data:image;base64," + base64.b64encode(A).decode()),
        {"type": "image_url", "image_url": f" {data_url(A)}\n"},
        {"type": "image", "image": data_url(A)},
        image_part(f"http://{host}/moved"),
        image_part(f"http://{host}/moved") | {"max_pixels": 10**6},
    )
    assert np.array_equal(spans, [noise(170, 110, seed=1).resize((168, 112))] * 5)
    assert asked[before:] == ["/moved", "/a.png"]


def test_a_heic_photo_under_another_label(api):
    [pixels] = seen(api, image_part(data_url(saved(picture := noise(2, 3).resize((56, 84)), "HEIF", quality=95))))
    assert np.abs(pixels.astype(int) - picture).mean() < 4


@pytest.mark.parametrize(
    ("shared", "on_part", "inside", "limits"),
    [
        ({"max_pixels": 20_000}, {}, {}, (3136, 20_000)),
        ({}, {"max_pixels": 20_000}, {}, (3136, 20_000)),
        ({}, {}, {"max_pixels": 20_000.5}, (3136, 20_000)),
        ({"size": {"shortest_edge": 90_000, "longest_edge": 10**6}}, {}, {}, (90_000, 10**6)),
        ({"max_pixels": 5000}, {"max_pixels": 10_000}, {"max_pixels": 20_000}, (3136, 20_000)),
        ({"min_pixels": 90_000}, {"max_pixels": 20_000}, {}, (20_000, 20_000)),
        ({"max_pixels": 20_000}, {}, {"min_pixels": 90_000}, (90_000, 90_000)),
        ({"min_pixels": 10**6}, {}, {"detail": "low"}, (512 * 512, 512 * 512)),
    ],
)
def test_pixel_limits_wherever_they_are_given(api, shared, on_part, inside, limits):
    part = {"type": "image_url", "image_url": {"url": PHOTO, **inside}, **on_part}
    [pixels] = seen(api, part, mm_processor_kwargs=shared)
    assert pixels.shape[:2] == smart_resize(200, 300, 28, *limits)


def test_the_response_gives_sizes_as_a_person_sees_them(api):
    exif = noise(1, 1).getexif()
    exif[0x0112] = 6
    sideways = image_part(data_url(saved(noise(100, 60), "JPEG", exif=exif)))
    response = send(api, sideways, image_part(PHOTO) | {"resized_width": 60, "resized_height": 110})
    assert response.json()["media"] == [
        {"type": "image", "width": 60, "height": 100, "processed_width": 56, "processed_height": 112, "tokens": 8},
        {"type": "image", "width": 300, "height": 200, "processed_width": 56, "processed_height": 112, "tokens": 8},
    ]


@pytest.mark.parametrize(
    ("on_part", "shared", "message"),
    [
        ({"resized_width": 56}, {}, "together"),
        ({"min_pixels": 9000, "max_pixels": 8000}, {}, "above its max_pixels"),
        ({"max_pixels": 0}, {}, "content[0].max_pixels"),
        ({"min_pixels": 10**9}, {}, "--max-pixels"),
        ({"resized_width": 10**5, "resized_height": 10**5}, {}, "--max-pixels"),
        ({}, {"do_resize": False}, "mm_processor_kwargs.do_resize"),
    ],
)
def test_what_cannot_be_honoured_is_refused(api, on_part, shared, message):
    assert message in refusal(api, image_part(PHOTO) | on_part, mm_processor_kwargs=shared)


def test_the_servers_limit_and_folder(make_engine, tmp_path):
    (tmp_path / "a.png").write_bytes(png(300, 200))
    with local_api(make_engine(max_pixels=20_000), allowed_local_media_path=str(tmp_path)) as api:
        [pixels] = seen(api, image_part((tmp_path / "a.png").as_uri()) | {"max_pixels": 10**6})
    assert pixels.shape[:2] == smart_resize(200, 300, 28, 3136, 20_000)
