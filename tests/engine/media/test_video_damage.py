"""A damaged video is shown as a player shows it. The right frames come from PyAV, decoding every packet."""

import io

import av
import numpy as np
import pytest

from engine.errors import RequestError
from engine.media.video.packet_decoder import PacketDecoder
from tests.support.videos import LOSSLESS, encoded, frames_of, opened, packets_of, panning, playable

STREAMED = {"movflags": "faststart"}
GROUPS = {"g": "6", "bf": "0", "sc_threshold": "0"}
FILES = {
    "H.264": {**GROUPS, "muxing": STREAMED},
    "H.264 with B-frames": {"g": "6", "bf": "2", "x264-params": "b-adapt=0:scenecut=0", "muxing": STREAMED},
    "H.264 in Matroska": {**GROUPS, "container": "matroska"},
    "HEVC": {"codec": "libx265", "x265-params": "keyint=6:open-gop=0:log-level=none:pools=none", "muxing": STREAMED},
    "VP8": {"container": "webm", "codec": "libvpx", "g": "6"},
    "VP9": {"container": "webm", "codec": "libvpx-vp9", "g": "6", "cpu-used": "8"},
    "AV1": {"codec": "libsvtav1", "g": "6", "preset": "12", "svtav1-params": "lp=1", "muxing": STREAMED},
    "MPEG-4 in AVI": {"container": "avi", "codec": "mpeg4", "g": "6"},
    "MJPEG in AVI": {"container": "avi", "codec": "mjpeg", "layout": "yuvj420p"},
    "ProRes": {"container": "mov", "codec": "prores", "layout": "yuv422p10le", "muxing": STREAMED},
}
COUNT = 24


def overwritten(file, start, end):
    return file[:start] + b"\xff" * (end - start) + file[end:]


def on_show(frames, times):
    """A player keeps the last frame up until it has another, and begins with the first that it has."""
    return [frames[max((t for t in frames if t <= time), default=min(frames))] for time in times]


@pytest.mark.parametrize("number", [0, 3, 12, COUNT - 1], ids=["first", "within a group", "key frame", "last"])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_packet_loses_only_the_frames_that_need_it(spec, name, number):
    packets = packets_of(whole := encoded(panning(COUNT), **FILES[name]))
    frames = playable(file := overwritten(whole, *packets[number][1:]))
    assert 0 < len(frames) < COUNT
    clip = opened(spec, file, do_sample_frames=False)
    assert np.array_equal(frames_of(clip), on_show(frames, sorted(time for time, _, _ in packets)))
    assert clip.describe()["lost_frames"] == COUNT - len(frames)


@pytest.mark.parametrize("lost", [range(5), range(10, 16), range(17, COUNT)], ids=["start", "middle", "end"])
def test_the_stand_in_for_a_lost_frame_may_be_one_that_was_not_chosen(spec, lost):
    packets = packets_of(file := encoded(panning(COUNT), container="mov", codec="mjpeg", layout="yuvj420p"))
    for number in lost:
        file = overwritten(file, *packets[number][1:])
    expected = on_show(playable(file), [packets[index][0] for index in (0, 8, 15, 23)])
    assert np.array_equal(frames_of(opened(spec, file, nframes=4)), expected)


def test_one_lost_frame_does_not_make_the_whole_file_be_decoded(spec, monkeypatch):
    file = encoded(panning(100), container="mov", codec="mjpeg", layout="yuvj420p")
    decoded, decode = set(), PacketDecoder.decode
    monkeypatch.setattr(PacketDecoder, "decode", lambda *given: decoded.add(given[2]) or decode(*given))
    opened(spec, overwritten(file, *packets_of(file)[-1][1:]), nframes=2).decode()
    assert decoded == {0, 98, 99}


CUT = FILES | {"FFV1": LOSSLESS, "H.264 in AVI": {**GROUPS, "container": "avi"}}


@pytest.mark.parametrize("within", [0, 0.5], ids=["between packets", "within a packet"])
@pytest.mark.parametrize("name", CUT)
def test_a_download_that_was_cut_off(spec, name, within):
    _, start, end = packets_of(whole := encoded(panning(COUNT), **CUT[name]))[18]
    frames = playable(file := whole[: start + int(within * (end - start))])
    shown = frames_of(clip := opened(spec, file, do_sample_frames=False))
    assert np.array_equal(shown[:18], list(frames.values())[:18])
    assert clip.describe()["lost_frames"] == COUNT - len(frames)


@pytest.mark.parametrize(
    "kind",
    [
        {"container": "webm", "codec": "libvpx", "muxing": {"live": "1"}},
        {**GROUPS, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
        {"container": "gif", "codec": "gif", "layout": "rgb8"},
    ],
    ids=["live WebM", "MP4 in fragments", "GIF"],
)
@pytest.mark.parametrize("into", [-20, -2, 9])
def test_a_cut_file_that_does_not_say_how_long_it_was(spec, kind, into):
    _, start, _ = packets_of(whole := encoded(panning(COUNT), **kind))[18]
    shown = frames_of(clip := opened(spec, whole[: start + into], do_sample_frames=False))
    assert np.array_equal(shown[:17], list(playable(whole).values())[:17])
    assert clip.describe()["lost_frames"] >= 1


@pytest.mark.parametrize("name", ["VP8", "MPEG-4 in AVI"])
def test_a_file_that_lacks_only_its_index_or_has_bytes_after_it_has_lost_nothing(spec, name):
    whole = encoded(panning(COUNT), **FILES[name])
    for file in whole[:-5], whole + bytes(100):
        clip = opened(spec, file, do_sample_frames=False)
        assert np.array_equal(frames_of(clip), list(playable(whole).values()))
        assert "lost_frames" not in clip.describe()


@pytest.mark.parametrize("name", ["VP8", "MPEG-4 in AVI", "H.264"])
def test_a_pause_in_the_times_is_no_loss(spec, name):
    clip = opened(spec, encoded(panning(6), times=[0, 100, 200, 3000, 3100, 3200], **FILES[name]))
    clip.decode()
    assert "lost_frames" not in clip.describe()


@pytest.mark.parametrize(
    "kind", [{"container": "matroska", "muxing": {"cluster_time_limit": "500"}}, {"container": "avi"}]
)
def test_damage_to_the_container_itself(spec, kind):
    packets = packets_of(whole := encoded(panning(COUNT), codec="mjpeg", layout="yuvj420p", **kind))
    frames = playable(file := overwritten(whole, packets[7][2], packets[9][2]))
    shown = frames_of(clip := opened(spec, file, do_sample_frames=False))
    assert np.array_equal(shown[-1], list(playable(whole).values())[-1])
    assert clip.describe()["lost_frames"] == COUNT - len(frames) > 0


def test_an_error_from_the_demuxer_keeps_the_frames_before_it(spec):
    whole = encoded(panning(COUNT), **FILES["H.264"])
    at = whole.index(b"stsz") + 16 + 4 * 18
    file = whole[:at] + (2**30 - 1).to_bytes(4) + whole[at + 4 :]  # the size of one sample
    with av.open(io.BytesIO(file)) as container, pytest.raises(av.FFmpegError):
        list(container.demux())
    shown = frames_of(clip := opened(spec, file, do_sample_frames=False))
    assert np.array_equal(shown, list(playable(whole).values())[:18])
    assert clip.describe()["lost_frames"] == COUNT - 18


def test_a_file_with_no_good_frame_is_refused(spec):
    packets = packets_of(whole := encoded(panning(COUNT), **FILES["H.264"]))
    with pytest.raises(RequestError, match="no frame that can be decoded"):
        opened(spec, overwritten(whole, packets[0][1], packets[-1][2]), nframes=2).decode()
