import numpy as np
import PIL.Image
import pytest

from tests.support.agreement import TOLERANCE
from tests.support.chats import A, data_url, image_part, png, saved, user
from tests.support.http import client_of
from tests.support.videos import (
    LOSSLESS,
    OWN_SIZE,
    encoded,
    frames_url,
    joined,
    panning,
    playable,
    refusal,
    seen,
    send,
    video_part,
    video_url,
)

FRAMES = np.stack(panning(16))
FILE = encoded(FRAMES, rate=4, **LOSSLESS)  # 4 seconds
STILLS = [saved(PIL.Image.fromarray(frame)) for frame in FRAMES[:5]]


def indices(spans):
    return [next(i for i, known in enumerate(FRAMES) if (known == frame).all()) for frame in np.concatenate(spans)]


@pytest.mark.parametrize(
    ("part", "shared", "expected"),
    [
        (video_part(FILE), {}, [0, 2, 4, 6, 9, 11, 13, 15]),
        ({"type": "video_url", "video_url": video_url(FILE)}, {"fps": 1}, [0, 5, 10, 15]),
        ({"type": "video_url", "video_url": {"url": video_url(FILE), "fps": 1}}, {"num_frames": 2}, [0, 5, 10, 15]),
        ({"type": "video", "video": video_url(FILE), "nframes": 2}, {"fps": [4]}, [0, 15]),
        (video_part(FILE, max_frames=4), {}, [0, 5, 10, 15]),
        (video_part(FILE, video_start=1, video_end=2.5), {}, [4, 6, 8, 10]),
        (video_part(FILE), {"do_sample_frames": False}, list(range(16))),
        ({"type": "video_url", "video_url": {"url": frames_url(STILLS)}}, {"fps": [2.0]}, [0, 1, 2, 3, 4, 4]),
        ({"type": "video_url", "video_url": frames_url(STILLS[:1])}, {"do_sample_frames": False}, [0, 0]),
        ({"type": "video", "video": list(map(data_url, STILLS))}, {}, [0, 1, 2, 3, 4, 4]),
        ({"type": "video", "video": list(map(data_url, STILLS)), "max_frames": 2}, {}, [0, 4]),
    ],
)
def test_every_spelling(api, part, shared, expected):
    assert indices(seen(api, part, mm_processor_kwargs=shared | OWN_SIZE)) == expected


def test_a_list_of_rates_has_one_for_each_video(api):
    parts = video_part(FILE), image_part(data_url(A)), video_part(FILE)
    first, image, second = send(api, *parts, mm_processor_kwargs={"fps": [1, 3]} | OWN_SIZE).json()["media"]
    sizes = dict.fromkeys(["width", "height", "processed_width", "processed_height"], 56)
    assert first == {"type": "video", **sizes, "tokens": 8, "frames": 4}
    assert (image["type"], second["frames"]) == ("image", 12)
    assert "3 rates, for 2" in refusal(api, *parts, mm_processor_kwargs={"fps": [1, 2, 3]})


def test_the_reply_says_when_frames_were_lost(api):
    whole = encoded(panning(10), rate=5, bf="0", muxing={"movflags": "faststart"})
    [intact], [cut] = (send(api, video_part(file)).json()["media"] for file in (whole, whole[:-5]))
    assert (intact["frames"], intact["tokens"], len(playable(whole[:-5]))) == (4, 288, 9)
    assert "lost_frames" not in intact
    assert cut == intact | {"lost_frames": 1}


def test_a_recording_that_grows_from_720p_to_1080p(api):
    parts = [[np.full((*size, 3), shade, np.uint8)] * 2 for size, shade in [((720, 1280), 30), ((1080, 1920), 90)]]
    [media] = send(api, video_part(joined(parts, "webm", "libvpx"))).json()["media"]
    sizes = {"width": 1280, "height": 720, "processed_width": 1008, "processed_height": 560}
    assert media == {"type": "video", **sizes, "tokens": 1440, "frames": 4}
    assert [span.image.pixels.mean() for span in api.last_request.spans] == pytest.approx([30, 90], abs=2)


def test_a_file_beside_an_image_agrees_with_transformers(api, reference):
    content = [image_part(data_url(A)), video_part(encoded(FRAMES[:4], **LOSSLESS)), {"type": "text", "text": "What?"}]
    reply = client_of(api).chat.completions.create(
        model="m", messages=user(*content), max_tokens=4, temperature=0, logprobs=True
    )
    [ids] = reference.generate(chat := user(A, STILLS[:4], "What?"), max_tokens=4)
    assert reply.usage.prompt_tokens == reference.inputs(chat)["input_ids"].shape[1]
    for entry, token_id, row in zip(reply.choices[0].logprobs.content, ids, reference.logprobs(chat, ids), strict=True):
        assert abs(entry.logprob - row[token_id]) < TOLERANCE


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (video_part(FILE, fps=1, nframes=2), "Only one of"),
        (video_part(FILE, fps=0), "content[0].fps"),
        (video_part(FILE, nframes=18), "has 16 frames"),
        (video_part(FILE, min_frames=8, max_frames=4), "above max_frames"),
        (video_part(FILE, video_start=5), "no frame between"),
        ({"type": "video", "video": []}, "no frames"),
        ({"type": "video", "video": [1]}, "content[0].video: Input should be a URL or a list"),
        ({"type": "video", "video": frames_url(STILLS), "video_end": 1}, "no times"),
        ({"type": "video", "video": frames_url([STILLS[0], png(60, 56)])}, "(frame 1) is 60x56"),
        ({"type": "video", "video": frames_url(STILLS) + ",@"}, "(frame 5) has a data URL that is not valid"),
    ],
)
def test_refusals(api, part, message):
    assert message in refusal(api, part)
