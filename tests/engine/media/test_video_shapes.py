"""Videos whose frames change size, are cropped by their container, or are partly transparent."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest

from engine.errors import RequestError
from engine.media.base import MediaPolicy
from engine.media.video.frame_sizes import FrameSizes
from tests.support.boxes import box, clap, with_track_properties
from tests.support.videos import LOSSLESS, encoded, every_frame, frames_of, joined, opened, packets_of, panning

X265 = {"x265-params": "log-level=none:pools=none:bframes=0"}
KINDS = {
    "H.264 in MP4": ("mp4", "libx264", {"bf": "0"}),
    "H.264 in Matroska": ("matroska", "libx264", {"bf": "0"}),
    "H.264 in AVI": ("avi", "libx264", {"bf": "0"}),
    "HEVC": ("mp4", "libx265", X265),
    "VP8": ("webm", "libvpx", {}),
    "VP9": ("webm", "libvpx-vp9", {"cpu-used": "8"}),
    "VP9 in 4:4:4": ("webm", "libvpx-vp9", {"cpu-used": "8", "layout": "yuv444p"}),
    "VP9 in RGB": ("webm", "libvpx-vp9", {"cpu-used": "8", "layout": "gbrp"}),
    "AV1": ("webm", "libsvtav1", {"preset": "12", "svtav1-params": "lp=1"}),
    "MPEG-4": ("avi", "mpeg4", {}),
    "MPEG-2": ("matroska", "mpeg2video", {}),
    "MJPEG": ("avi", "mjpeg", {"layout": "yuvj420p"}),
    "ProRes": ("mov", "prores", {"layout": "yuv422p10le"}),
}


def changing(name, *sizes, **more):
    container, codec, options = KINDS[name]
    return joined([panning(2, *size) for size in sizes], container, codec, **options, **more)


def scaled(frame, size):
    return np.asarray(PIL.Image.fromarray(frame).resize(size, PIL.Image.Resampling.BICUBIC))


@pytest.mark.parametrize("name", KINDS)
def test_frames_that_grow_and_shrink(spec, name):
    file = changing(name, *(sizes := [(112, 84), (448, 336), (224, 168), (896, 672)]))
    parts = [changing(name, size) for size in sizes] if name == "MPEG-2" else [file]  # PyAV loses a frame at a change
    expected = [scaled(frame, (112, 84)) for part in parts for frame in every_frame(part)]
    clip = opened(spec, file)
    assert np.array_equal(frames_of(clip), expected)
    assert "lost_frames" not in clip.describe()
    assert clip.decoding_bytes > 16 * 896 * 672 * 3  # the most frames that a codec keeps, in 4:2:0 of 10 bits
    with pytest.raises(RequestError, match=r"896x672.*--max-file-pixels"):
        opened(spec, file, MediaPolicy(max_file_pixels=500_000))


@pytest.mark.parametrize("name", ["H.264 in MP4", "VP8", "VP9", "AV1", "MJPEG"])
def test_a_frame_that_is_larger_than_was_planned_for_is_never_decoded(spec, name, monkeypatch):
    monkeypatch.setattr(FrameSizes, "of", lambda self, packet: [])
    file = changing(name, (112, 84), (896, 672))
    clip = opened(spec, file)
    assert np.array_equal(frames_of(clip), np.stack(every_frame(file)[:2])[[0, 1, 1, 1]])
    assert clip.describe()["lost_frames"] == 2


def test_vp9_can_grow_between_key_frames(spec):
    """The header is written from section 6.2 of the specification, since no encoder at hand changes size this way."""
    fields = "10", "00", "0", "1", "1", "0", "00", "0" * 8, "0" * 12, "000", f"{335:016b}", f"{251:016b}"
    header = int("".join(fields).ljust(128, "0"), 2).to_bytes(16)
    file = encoded(panning(2, 112, 84), container="webm", codec="libvpx-vp9")
    with av.open(io.BytesIO(file)) as container:
        sizes = FrameSizes(container.streams.video[0])
        assert [sizes.of(packet) for packet in container.demux() if packet.size] == [[(112, 84)], []]
        assert sizes.of(av.Packet(header)) == [(336, 252)]


@pytest.mark.parametrize(
    ("size", "area"), [((168, 336), np.s_[:, 56:112]), ((336, 112), np.s_[28:84, :])], ids=["taller", "wider"]
)
@pytest.mark.parametrize("name", ["H.264 in MP4", "VP8"])
def test_a_frame_of_another_shape_is_shown_whole_between_bars(spec, name, size, area):
    file = changing(name, (168, 112), size)
    expected = np.zeros((112, 168, 3), np.uint8)
    expected[area] = scaled(every_frame(file)[-1], expected[area].shape[1::-1])
    assert np.array_equal(frames_of(opened(spec, file))[-1], expected)


def test_fewer_but_wider_pixels_keep_the_shape(spec):
    file = changing("H.264 in MP4", (168, 112), (84, 112), aspects=[Fraction(1), Fraction(2)])
    assert np.array_equal(frames_of(opened(spec, file))[-1], scaled(every_frame(file)[-1], (168, 112)))


def test_settings_that_only_a_skipped_key_frame_brings_are_kept(spec):
    parts = [panning(2, 112, 84), panning(12, 224, 168)]
    file = joined(parts, "mp4", "libx264", bf="0", g="4", sc_threshold="0")
    for _, start, _ in packets_of(file)[6::4]:  # later key frames: their SPS and PPS become filler data
        for _ in range(2):
            assert file[start + 4] & 31 in (7, 8)
            file = file[: start + 4] + b"\x0c" + file[start + 5 :]
            start += 4 + int.from_bytes(file[start : start + 4])
    assert np.array_equal(frames_of(opened(spec, file, nframes=2))[-1], scaled(every_frame(file)[-1], (112, 84)))


@pytest.mark.parametrize("degrees", [0, 90])
def test_the_clean_aperture_of_an_mp4(spec, degrees):
    """Its centre is 14 to the right and 7 up, so it begins at (112 - 56) / 2 + 14 and (56 - 28) / 2 - 7."""
    whole = encoded(panning(2, 112, 56), prepare=lambda stream: stream.set_display_rotation(degrees))
    file = bytearray(with_track_properties(whole, clap(56, 28, 14, -7)))
    struct.pack_into(">2I", file, file.index(b"tkhd") + 80, 56 << 16, 28 << 16)  # the size to be shown at
    expected = np.rot90(np.stack(every_frame(whole))[:, 7:35, 42:98], degrees // 90, axes=(1, 2))
    assert np.array_equal(frames_of(opened(spec, bytes(file))), expected)


def test_a_clean_aperture_of_wide_pixels(spec):
    file = with_track_properties(encoded(panning(2, 112, 56)), clap(56, 56), box(b"pasp", struct.pack(">2I", 2, 1)))
    assert opened(spec, file).size == (112, 56)


@pytest.mark.parametrize(("display", "size"), [({}, (56, 28)), ({0x54B0: 112, 0x54BA: 28}, (112, 28))])
def test_the_crop_of_a_matroska_track(spec, display, size):
    """FFmpeg's muxer leaves no room, so the new elements take the place of a long title."""
    frames, fields = panning(2, 112, 56), {0x54CC: 42, 0x54BB: 7, 0x54DD: 14, 0x54AA: 21} | display
    added = b"".join(struct.pack(">HBB", name, 0x81, value) for name, value in fields.items())
    title = "x" * (len(added) - 3)
    file = bytearray(encoded(frames, prepare=lambda stream: stream.metadata.update(title=title), **LOSSLESS))
    name = file.index(title.encode()) - 3
    del file[name : name + len(added)]
    video = file.index(b"\xb0\x81\x70\xba\x81\x38")  # the width and the height, which come first in that element
    file[video - 1] += len(added)
    file[video:video] = added
    file[file.index(b"\x54\xb2\x81\x04") + 3] = 0  # the unit of the size to be shown at: pixels, in place of unknown
    expected = [scaled(frame[7:35, 42:98], size) for frame in frames]
    assert np.array_equal(frames_of(opened(spec, bytes(file))), expected)


def on_white(rgba):
    page = PIL.Image.new("RGBA", rgba.shape[1::-1], "white")
    return np.asarray(PIL.Image.alpha_composite(page, PIL.Image.fromarray(rgba)))[..., :3]


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
@pytest.mark.parametrize("chosen", [[0, 11], list(range(12))], ids=["two frames", "all"])
def test_a_transparent_webm_is_shown_on_white(spec, codec, chosen):
    """The right opacity is that of libvpx, which decodes it together with the colours."""
    frames = [np.dstack([frame, frame[..., 0]]) for frame in panning(12)]
    file = encoded(frames, container="webm", codec=codec, layout="yuva420p", g="4", **{"auto-alt-ref": "0"})
    decoder = av.CodecContext.create(codec, "r")
    with av.open(io.BytesIO(file)) as container:
        layers = [frame.to_ndarray(format="rgba") for packet in container.demux() for frame in decoder.decode(packet)]
    assert layers[0][..., 3].min() < 64
    expected = np.stack([on_white(layers[index]) for index in chosen])
    assert np.abs(frames_of(opened(spec, file, nframes=len(chosen))) - expected.astype(int)).max() <= 1
