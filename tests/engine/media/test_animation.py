"""Picture files that are sent as videos. The right frames are those that Pillow's readers give."""

import io

import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest

from engine.errors import RequestError
from engine.media.base import MediaPolicy
from tests.support.boxes import clap, irot, with_picture_properties, with_track_properties
from tests.support.chats import saved
from tests.support.videos import encoded, every_frame, frames_of, opened, panning

OPTIONS = {"AVIF": {"quality": 100, "subsampling": "4:4:4"}, "HEIF": {"quality": 100}, "WEBP": {"lossless": True}}
MOVING = ["AVIF", "WEBP", "PNG"]
ROUNDING = 2  # FFmpeg and libavif each round in their own way from YUV to RGB


def half_clear(shade):
    picture = PIL.Image.new("RGBA", (84, 56), (0, 0, 255, 0))
    picture.paste((shade, 0, 0, 255), (28, 0, 56, 56))
    picture.paste((0, shade, 0, 128), (56, 0, 84, 56))
    return picture


def animated(format, count=4, **options):
    first, *others = (half_clear(200 - 10 * index) for index in range(count))
    options = {"duration": 500} | OPTIONS.get(format, {}) | options
    return saved(first, format, save_all=True, append_images=others, **options)


def viewed(file):
    frames = [frame.convert("RGBA") for frame in PIL.ImageSequence.Iterator(PIL.Image.open(io.BytesIO(file)))]
    white = PIL.Image.new("RGBA", frames[0].size, "white")
    return np.stack([PIL.Image.alpha_composite(white, frame).convert("RGB") for frame in frames]).astype(int)


@pytest.mark.parametrize("format", ["AVIF", "HEIF", "WEBP"])
def test_a_still_picture_is_a_clip_of_one_frame(spec, format):
    clip = opened(spec, file := saved(half_clear(200), format, **OPTIONS[format]))
    assert np.abs(frames_of(clip) - viewed(file)).max() <= 1
    assert clip.describe()["frames"] == 1


@pytest.mark.parametrize("format", [*MOVING, "GIF"])
def test_an_animation_has_all_its_frames_on_white(spec, format):
    shown = frames_of(clip := opened(spec, file := animated(format, 12), fps=1))
    assert (shown[:, :, :28] == 255).all()
    assert np.abs(shown - viewed(file)[[0, 2, 4, 7, 9, 11]]).max() <= ROUNDING
    assert "lost_frames" not in clip.describe()


@pytest.mark.parametrize("format", MOVING)
def test_frames_keep_their_own_times(spec, format):
    file = animated(format, duration=[100, 2000, 300, 700])
    assert opened(spec, file).span_seconds == pytest.approx([(0 + 0.1) / 2, (2.1 + 2.4) / 2])
    with pytest.raises(RequestError, match=r"lasts 3.1 seconds.*--max-video-seconds"):
        opened(spec, file, MediaPolicy(max_video_seconds=3))


def test_the_picture_for_viewers_that_cannot_animate_is_no_frame(spec):
    file = animated("PNG", 5, default_image=True)
    assert np.abs(frames_of(opened(spec, file)) - viewed(file)[1:]).max() <= 1


@pytest.mark.parametrize("format", MOVING)
def test_an_animation_that_was_cut_off(spec, format):
    whole = animated(format, 6)
    shown = frames_of(clip := opened(spec, whole[:-30], do_sample_frames=False))
    assert np.abs(shown[:4] - viewed(whole)[:4]).max() <= ROUNDING
    assert clip.describe()["lost_frames"] >= 1


@pytest.mark.parametrize("add", [with_picture_properties, with_track_properties])
def test_a_sequence_is_cropped_and_turned(spec, add):
    whole = animated("AVIF")
    shown = frames_of(opened(spec, add(whole, clap(56, 28, 14), irot(1))))
    assert np.abs(shown - np.rot90(viewed(whole)[:, 14:42, 28:], axes=(1, 2))).max() <= ROUNDING


def test_a_sequence_of_hevc_pictures(spec):
    """A HEIF sequence is an MP4 with another brand and another kind of track."""
    video = encoded(panning(4), codec="libx265", muxing={"brand": "msf1"}, **{"x265-params": "log-level=none"})
    at = video.index(b"vide", video.index(b"hdlr"))
    assert np.array_equal(frames_of(opened(spec, video[:at] + b"pict" + video[at + 4 :])), every_frame(video))


@pytest.mark.parametrize("format", ["WEBP", "PNG"])
def test_an_animation_is_held_to_the_limits(spec, format):
    with pytest.raises(RequestError, match=r"84x56.*--max-file-pixels"):
        opened(spec, animated(format), MediaPolicy(max_file_pixels=4000))
    clip = opened(spec, animated(format))
    clip.abandon()
    with pytest.raises(RequestError, match="not decoded within"):
        clip.decode()
