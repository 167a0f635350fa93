import asyncio
import gc
import random
import threading
import tracemalloc

import httpx
import pytest

from deployments.budget import Budget
from deployments.ingress.media.decoding import Decoder
from deployments.ingress.prepare import Preparer
from deployments.settings import Settings
from deployments.telemetry.record import Record
from engine.media.images import FORMATS, ImageFile
from engine.media.source import MediaSource
from engine.media.video.frames import Video
from engine.prompt.chat import Chat, Message
from engine.prompt.options import Options
from tests.support.api import local_api
from tests.support.chats import A, data_url, image_part, noise, png, saved
from tests.support.videos import LOSSLESS, OWN_SIZE, encoded, frames_url, panning, refusal, seen, send, video_part

CLIP = encoded(panning(8), rate=2)
SMALL = image_part(data_url(png(28, 28)))
LIMITS = {
    "max_images": 2,
    "max_videos": 1,
    "max_file_pixels": 40_000,
    "max_video_frames": 4,
    "max_video_seconds": 4,
    "max_decoding_bytes": 10_000_000,
}


@pytest.fixture(scope="module")
def strict(make_engine):
    with local_api(make_engine(max_input_tokens=200), **LIMITS) as api:
        yield api


@pytest.mark.parametrize(
    ("parts", "flag"),
    [
        ([SMALL] * 3, "--max-images"),
        ([video_part(CLIP)] * 2, "--max-videos"),
        ([SMALL, image_part(data_url(png(201, 200)))], "--max-file-pixels"),
        ([video_part(encoded(panning(2, 202, 200)))], "--max-file-pixels"),
        ([video_part(CLIP, nframes=6)], "--max-video-frames"),
        ([video_part(CLIP, min_frames=6)], "--max-video-frames"),
        ([{"type": "video", "video": frames_url([A] * 5)}], "--max-video-frames"),
        ([video_part(encoded(panning(9), rate=2))], "--max-video-seconds"),
        ([video_part(encoded(panning(1000, 16, 16), rate=1000, codec="mpeg4"))], "--max-video-seconds"),
        ([SMALL, video_part(encoded(panning(2, 112, 112)), **OWN_SIZE)], "--max-decoding-bytes"),
        ([video_part(CLIP)], "--max-input-tokens"),
    ],
)
def test_a_refusal_names_its_flag_and_comes_before_decoding(strict, monkeypatch, parts, flag):
    decoded = []
    for kind in (ImageFile, Video):
        monkeypatch.setattr(kind, "decode", decoded.append)
    assert f"({flag})" in refusal(strict, *parts)
    assert not decoded


def test_a_request_at_the_limits_is_served(strict):
    assert len(seen(strict, SMALL, image_part(data_url(png(200, 200))), video_part(CLIP, **OWN_SIZE))) == 2 + 4 // 2


class Slow(ImageFile):
    """Decodes until it is told to stop."""

    def __init__(self, spec, needs):
        super().__init__(A, spec.vision, "here")
        self.decoding_bytes, self.started, self.may_end = needs, threading.Event(), threading.Event()

    def decode(self):
        self.started.set()
        self.may_end.wait(10)
        return []


def test_memory_is_held_until_the_thread_ends_even_if_the_client_has_left(spec):
    async def run():
        decoder, first, second = Decoder(100), Slow(spec, 60), Slow(spec, 60)
        left, waiting = (asyncio.create_task(decoder.decode_all([item])) for item in (first, second))
        assert await asyncio.to_thread(first.started.wait, 10)
        left.cancel()
        assert not await asyncio.to_thread(second.started.wait, 0.1)
        first.may_end.set()
        second.may_end.set()
        await asyncio.wait_for(waiting, 10)
        assert decoder.budget.free == 100

    asyncio.run(run())


def test_the_budget_serves_in_order_and_loses_nothing_to_cancellation():
    async def run():
        budget = Budget(100)
        await budget.take(60)
        large, small, last = (asyncio.create_task(budget.take(amount)) for amount in (100, 10, 50))
        await asyncio.sleep(0.01)
        assert not small.done()
        large.cancel()
        await asyncio.wait_for(small, 10)
        budget.give(60)
        last.cancel()  # after it was granted, but before it has run
        await asyncio.wait([last])
        assert budget.free == 90

    asyncio.run(run())


def test_a_decoded_request_holds_none_of_its_files(engine):
    preparer = Preparer(engine.spec, engine.tokenizer, Settings())
    part = MediaSource("image", (data_url(A + bytes(3_000_000)),), "here")

    async def held():
        prompt = Chat([Message("user", [part])])
        prepared = await preparer.prepare(prompt, Options(), engine.limits, Record(""))
        await preparer.finish(prepared, Record(""))
        await asyncio.sleep(0.05)  # for the threads to let go of their work
        return prepared, tracemalloc.get_traced_memory()[0]

    asyncio.run(held())  # which compiles the template
    gc.disable()  # a cycle would keep the bytes until some later collection
    tracemalloc.start()
    try:
        assert asyncio.run(held())[1] < 1_000_000
    finally:
        tracemalloc.stop()
        gc.enable()


def test_text_and_health_do_not_wait_for_decoding(api, monkeypatch):
    slow = Slow(api.engine.spec, 0)
    monkeypatch.setattr(ImageFile, "decode", lambda self, decode=ImageFile.decode: slow.decode() or decode(self))
    busy = threading.Thread(target=send, args=(api, *(image_part(data_url(png(28, 28, i))) for i in range(8))))
    busy.start()
    try:
        assert slow.started.wait(10)
        assert httpx.get(f"{api.url}/health").status_code == 200
        assert send(api, {"type": "text", "text": "Hi"}).status_code == 200
        assert busy.is_alive()
    finally:
        slow.may_end.set()
        busy.join()


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([64, 512, len(data)])) or 1)
        match rng.randrange(6):
            case 0:
                del data[at : at + rng.choice([1, 16, len(data)])]
            case 1:
                data[at:at] = data[at : at + rng.randint(1, 64)]
            case 2:
                data[at : at + 4] = rng.choice([b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\0\0\1\0"])
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def mutated_images(rng):
    picture, exif = noise(4, 4).resize((40, 30)), noise(1, 1).getexif()
    exif[0x0112] = 6
    files = [saved(picture, format, exif=exif) for format in FORMATS]
    files += [
        saved(picture.convert("P"), transparency=0),
        saved(picture.convert("RGBA"), "TIFF", compression="tiff_lzw"),
    ]
    while True:
        yield image_part(data_url(mutated(rng.choice(files), rng)))


def mutated_videos(rng):
    kinds = [
        {"prepare": lambda stream: stream.set_display_rotation(90), "g": "3"},
        {"container": "webm", "codec": "libvpx"},
        {"container": "avi", "codec": "mpeg4"},
        {"container": "gif", "codec": "gif", "layout": "rgb8"},
        LOSSLESS,
    ]
    files = [encoded(panning(6, 32, 32), **kind) for kind in kinds]
    while True:
        yield video_part(mutated(rng.choice(files), rng))


def mutated_urls(rng):
    still = png(3, 3)
    while True:
        kind, url = rng.choice([("image", data_url(still)), ("video", frames_url([still] * 2))])
        yield {"type": kind, kind: "data:" + mutated(url[5:].encode(), rng).decode("latin-1")}  # never another scheme


@pytest.mark.parametrize("parts", [mutated_images, mutated_videos, mutated_urls])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_mutated_media_are_served_or_refused(api, parts):
    source = parts(random.Random(0))
    options = {"min_pixels": 784, "max_pixels": 3136}
    assert {send(api, next(source), mm_processor_kwargs=options).status_code for _ in range(100)} == {200, 400}
    api.assert_nothing_is_held()
    assert api.service.preparer.decoder.budget.free == api.service.settings.max_decoding_bytes
