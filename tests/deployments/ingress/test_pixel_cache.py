import asyncio
import threading

import numpy as np
import pytest

from deployments.ingress.media.decoding import Decoder
from engine.errors import RequestError
from engine.media.base import MediaPolicy, Sizing
from engine.media.images import ImageFile
from tests.support.chats import data_url, image_part, noise, png, saved
from tests.support.videos import seen

A, B, C = (saved(noise(56, 56, seed), "PNG") for seed in range(3))
EACH = 56 * 56 * 3


@pytest.fixture
def decoded(monkeypatch):
    """The file of each decoding."""
    files, decode = [], ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda self: files.append(self._data) or decode(self))
    return files


def in_turn(decoder, items):
    async def run():
        return [(await decoder.decode_all([item]))[item].spans[0].pixels for item in items]

    return asyncio.run(run())


def test_a_later_request_decodes_only_what_is_new(api, decoded):
    photo = png(301, 203)
    [first] = seen(api, image_part(data_url(photo)))
    again, smaller = seen(api, image_part(data_url(photo)), image_part(data_url(photo)) | {"max_pixels": 10_000})
    assert again is first
    assert not first.flags.writeable
    assert smaller.size < first.size
    assert decoded == [photo, photo]


@pytest.mark.parametrize(
    ("room", "expected"), [(0, [A, B, A, C, A, B]), (EACH - 1, [A, B, A, C, A, B]), (2 * EACH, [A, B, C, B])]
)
def test_the_least_recently_used_goes_first(spec, decoded, room, expected):
    decoder = Decoder(10**6, room)
    in_turn(decoder, [ImageFile(data, spec.vision, "here") for data in (A, B, A, C, A, B)])
    assert decoded == expected
    assert decoder.cache.held_bytes <= room


def test_whatever_changes_the_pixels_changes_the_key(spec):
    photo = saved(noise(448, 448, 0), "JPEG")
    items = [
        ImageFile(photo, spec.vision, "here", Sizing(resized=size), MediaPolicy(fast_image_decoding=fast))
        for size in [(56, 112), (112, 56)]
        for fast in (False, True)
    ]
    np.testing.assert_equal(in_turn(Decoder(10**8, 10**6), items), [item.decode()[0].pixels for item in items])


def at_once(spec, data):
    async def run():
        decoder = Decoder(10**6, 10**6)
        calls = (decoder.decode_all([ImageFile(data, spec.vision, name)]) for name in "xyz")
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run())


def test_requests_at_the_same_time_decode_once(spec, decoded):
    assert [len(result) for result in at_once(spec, A)] == [1, 1, 1]
    assert decoded == [A]


def test_each_request_for_a_damaged_file_is_told_of_its_own_part(spec):
    errors = at_once(spec, A[:-2000])
    assert [(type(error), str(error)[:25]) for error in errors] == [
        (RequestError, f"The image at {name} is damaged") for name in "xyz"
    ]


def test_a_request_that_leaves_does_not_take_the_others_with_it(spec):
    started, may_end = threading.Event(), threading.Event()
    first, second = ImageFile(A, spec.vision, "x"), ImageFile(A, spec.vision, "y")
    first.decode = lambda: started.set() or may_end.wait(10)

    async def run():
        decoder = Decoder(10**6, 10**6)
        leaving, staying = (asyncio.create_task(decoder.decode_all([item])) for item in (first, second))
        await asyncio.to_thread(started.wait, 10)
        leaving.cancel()
        return await asyncio.wait_for(staying, 5)

    assert asyncio.run(run())[second].spans[0].key == second.decode()[0].key
    may_end.set()
