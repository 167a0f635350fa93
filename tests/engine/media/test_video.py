import ast
import gc
import io
import tracemalloc
import weakref
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pytest
import torch
from transformers.models import qwen2_vl

from engine.errors import RequestError
from engine.media.base import MediaPolicy, Sizing
from engine.media.video import containers
from engine.media.video.file import VideoFile
from engine.media.video.frames import FrameList, Timing
from engine.media.video.packet_decoder import PacketDecoder
from tests.support.agreement import assert_batch_agrees
from tests.support.chats import A, B, noise, png, user
from tests.support.videos import LOSSLESS, encoded, every_frame, frames_of, panning

OWN_SIZE = Sizing(min_pixels=28 * 28)
CLIP = [png(90, 60, seed) for seed in range(3)]


@pytest.fixture
def video(spec):
    return lambda file, sizing=OWN_SIZE, policy=None, **timing: VideoFile(
        file, spec.vision, "here", sizing, Timing(**timing), policy or MediaPolicy()
    )


def evenly(first, last, count):
    """As qwen-vl-utils writes it."""
    return torch.linspace(first, last, count).round().long().tolist()


# The counts are what `smart_nframes` of qwen-vl-utils 0.0.14 returns.
@pytest.mark.parametrize(
    ("total", "rate", "timing", "count"),
    [
        (90, 30, {}, 6),
        (89, 30, {}, 4),
        (20, 30, {}, 4),
        (3, 30, {}, 2),
        (50, 5, {"fps": 1.3}, 12),
        (21, 1, {}, 20),
        (50, 5, {"max_frames": 7}, 6),
        (50, 25, {"min_frames": 9}, 10),
        (50, 25, {"nframes": 7}, 8),
        (50, 25, {"nframes": 5}, 4),
    ],
)
@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_frames_are_chosen_as_by_qwen_vl_utils(video, container, total, rate, timing, count):
    file = encoded(panning(total, 28, 28), rate, container, "mpeg4")
    assert video(file, **timing).chosen == evenly(0, total - 1, count)


@pytest.mark.parametrize("total", [12_554, 50_001, 108_000])
def test_rounding_in_a_long_video(video, total):
    clip = video(encoded(panning(2)))
    assert clip.choose_frames(range(total), total / 30, Timing()) == evenly(0, total - 1, 768)


# The sizes are those of `fetch_video` in qwen-vl-utils 0.0.14, with MODEL_SEQ_LEN=32768.
@pytest.mark.parametrize(
    ("size", "frames", "sizing", "expected"),
    [
        ((64, 48), 4, {}, (392, 280)),
        ((1280, 720), 4, {}, (1008, 560)),
        ((1280, 720), 120, {}, (812, 448)),
        ((1280, 720), 768, {}, (420, 224)),
        ((1280, 720), 4, {"max_pixels": 360 * 420}, (504, 280)),
        ((1280, 720), 8, {"total_pixels": 400_000, "min_pixels": 3136}, (420, 224)),
        ((1280, 720), 4, {"resized": (300, 100)}, (308, 112)),
    ],
)
def test_frames_are_sized_as_by_qwen_vl_utils(spec, size, frames, sizing, expected):
    header = io.BytesIO()
    PIL.Image.new("1", size).save(header, "PNG")
    clip = FrameList([header.getvalue()] * frames, spec.vision, "here", Sizing(**sizing), Timing(), MediaPolicy())
    assert clip.processed_size == expected


FILES = {
    "H.264 with B-frames": {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"},
    "H.264 with open groups": {"g": "12", "bf": "3", "x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
    "H.264 in Matroska": {"container": "matroska", "g": "12", "bf": "3"},
    "H.264 in fragments": {"g": "12", "bf": "3", "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "WebM without a length": {"container": "webm", "codec": "libvpx", "muxing": {"live": "1"}},
    "H.264 in AVI": {"container": "avi", "g": "12", "bf": "3"},
    "HEVC in HDR": {
        "codec": "libx265",
        "layout": "yuv420p10le",
        "x265-params": "keyint=12:colorprim=bt2020:transfer=arib-std-b67:colormatrix=9:log-level=none:pools=none",
    },
    "MPEG-4 in MOV": {"container": "mov", "codec": "mpeg4", "g": "12", "bf": "2"},
    "VP8": {"container": "webm", "codec": "libvpx", "g": "12"},
    "VP9": {"container": "webm", "codec": "libvpx-vp9", "g": "12", "cpu-used": "8"},
    "AV1": {"codec": "libsvtav1", "g": "12", "preset": "12", "svtav1-params": "lp=1"},
    "H.264, interlaced": {"x264-params": "interlaced=1"},
    "MPEG-2": {"codec": "mpeg2video", "rate": 25, "g": "12", "bf": "2"},
    "ProRes": {"container": "mov", "codec": "prores", "layout": "yuv422p10le"},
    "MJPEG": {"container": "avi", "codec": "mjpeg", "layout": "yuvj420p"},
    "GIF": {"container": "gif", "codec": "gif", "layout": "rgb8"},
}


@pytest.mark.parametrize("name", FILES)
def test_chosen_frames_are_those_of_a_full_decode(video, name):
    file = encoded(panning(48, 84, 84), **FILES[name])
    everything = np.stack(every_frame(file))
    for count in (2, 4, 10, 48):
        assert np.array_equal(frames_of(clip := video(file, nframes=count)), everything[evenly(0, 47, count)])
        assert "lost_frames" not in clip.describe()


def test_stretches_without_a_chosen_frame_are_not_decoded(video, monkeypatch):
    decoded, decode = [], PacketDecoder.decode
    monkeypatch.setattr(PacketDecoder, "decode", lambda *given: decoded.append(given[2]) or decode(*given))
    clip = video(encoded(panning(60), g="10", bf="0", sc_threshold="0"), nframes=2)
    assert not decoded
    clip.decode()
    assert decoded == [0, *range(50, 60)]


def test_frames_that_an_edit_list_hides_are_not_chosen(video):
    file = encoded(panning(12), times=list(range(-300, 900, 100)), bf="0")
    assert len(shown := every_frame(file)) == 9
    assert np.array_equal(frames_of(video(file, nframes=4)), np.stack(shown)[evenly(0, 8, 4)])


def test_a_variable_rate_counts_the_real_length(video):
    frames, times = panning(30), [*range(0, 200, 10), *range(500, 5500, 500)]
    clip = video(file := encoded(frames, 100, times=times, **LOSSLESS))
    assert np.array_equal(frames_of(clip), np.stack(frames)[evenly(0, 29, 10)])  # 5 seconds, whatever the header says
    assert video(file, video_start=0.5, video_end=2, nframes=4).chosen == [20, 21, 22, 23]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_is_turned_upright(video, degrees, mirrored):
    """FFmpeg's matrix turns anticlockwise, and then mirrors."""
    file = encoded(panning(2, 84, 56), prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(every_frame(file), degrees // 90, axes=(1, 2))[:, :, :: -1 if mirrored else 1]
    clip = video(file)
    assert np.array_equal(frames_of(clip), expected)
    assert (clip.describe()["height"], clip.describe()["width"]) == expected.shape[1:3]
    assert clip.processed_size == clip.size


def test_pixels_that_are_not_square(video):
    file = encoded(panning(2), prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2)))
    assert frames_of(video(file)).shape == (2, 56, 112, 3)


def test_the_checkpoints_filter_is_used(spec):
    frames, nearest = panning(2, 90, 60), PIL.Image.Resampling.NEAREST
    vision = replace(spec.vision, resample=nearest)
    clip = VideoFile(encoded(frames, **LOSSLESS), vision, "here", OWN_SIZE, Timing(), MediaPolicy())
    assert np.array_equal(frames_of(clip), [PIL.Image.fromarray(frame).resize((84, 56), nearest) for frame in frames])


def test_one_frame_is_a_still_clip(video):
    [frame] = panning(1)
    assert np.array_equal(frames_of(video(encoded([frame], **LOSSLESS))), [frame, frame])


def test_only_the_chosen_frames_are_kept(video):
    clip = video(encoded(panning(100, 224, 224), codec="mpeg4", g="100"), nframes=4)
    tracemalloc.start()
    try:
        clip.decode()
        assert tracemalloc.get_traced_memory()[1] < 12 * 224 * 224 * 3
    finally:
        tracemalloc.stop()


def test_decoding_ends_when_it_is_abandoned_or_late(video):
    file = encoded(panning(8))
    abandoned = video(file)
    abandoned.abandon()
    for clip in (abandoned, video(file, policy=MediaPolicy(max_decoding_seconds=1e-9))):
        with pytest.raises(RequestError, match="not decoded within"):
            clip.decode()


def test_a_container_cannot_understate_the_size_of_its_frames(video):
    file = bytearray(honest := encoded(panning(2, 448, 448)))
    at = file.index(b"avc1", file.index(b"stsd")) + 28
    file[at : at + 4] = bytes([0, 28, 0, 28])
    clip = video(bytes(file))
    assert clip.decoding_bytes == video(honest).decoding_bytes
    assert np.array_equal(frames_of(clip), every_frame(honest))
    with pytest.raises(RequestError, match=r"448x448.*--max-file-pixels"):
        video(bytes(file), policy=MediaPolicy(max_file_pixels=100_000))


def test_a_video_lets_go_of_its_file_without_a_collection(video):
    clip = video(encoded(panning(4)))
    clip.decode()
    gone = weakref.ref(clip)
    gc.disable()
    try:
        del clip
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("box", "offset"), [(b"stsz", 12), (b"elst", 8)])
def test_a_small_file_cannot_declare_a_huge_index(video, monkeypatch, box, offset):
    file, huge = encoded(panning(4)), (10**7).to_bytes(4)
    at, media = file.rindex(box) + offset, file.index(b"mdat") + 100
    assert video(file[:media] + box + huge * 3 + file[media + 16 :]).chosen  # among the frames it means nothing
    monkeypatch.delattr(av, "open")
    with pytest.raises(RequestError, match=r"index .*\(--max-video-seconds"):
        video(file[:at] + huge + file[at + 4 :])


def test_a_file_that_names_another_is_not_followed(video, tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(encoded(panning(4)))
    monkeypatch.chdir(tmp_path)
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    assert len(every_frame(playlist)) == 4  # FFmpeg would
    with pytest.raises(RequestError, match="none of these formats"):
        video(playlist)
    monkeypatch.setattr(containers, "demuxer", lambda data: "concat")  # either guard is enough
    with pytest.raises(RequestError, match="none of these formats"):
        video(playlist)


def test_files_that_are_not_videos(video):
    sound = io.BytesIO()
    with av.open(sound, "w", "matroska") as output:
        stream, frame = output.add_stream("flac", 8000), av.AudioFrame("s16", "stereo", 800)
        frame.sample_rate, frame.pts = 8000, 0
        output.mux(stream.encode(frame) + stream.encode())
    rare = encoded(panning(2), container="avi", codec="msmpeg4v2")
    for file, message in (b"", "formats"), (A, "formats"), (sound.getvalue(), "no video track"), (rare, "codecs"):
        with pytest.raises(RequestError, match=f"video at here .*{message}"):
            video(file)


def test_the_reference_lays_out_patches_as_the_video_processor_does(reference):
    """That processor cannot be imported without torchvision, but its `patchify` needs only torch."""
    source = ast.parse(Path(qwen2_vl.__file__).with_name("video_processing_qwen2_vl.py").read_text())
    scope = {"torch": torch}
    exec(ast.unparse(next(n for n in ast.walk(source) if getattr(n, "name", "") == "patchify")), scope)
    frames = torch.tensor(np.stack([noise(392, 280, seed) for seed in range(3)])) / 255
    frames = (frames - torch.tensor(reference.images.image_mean)) / torch.tensor(reference.images.image_std)
    expected, *grid = scope["patchify"](None, frames.permute(0, 3, 1, 2)[None].contiguous(), 14, 2, 2)
    patches, ours = reference.video([png(392, 280, seed) for seed in range(3)])
    assert ours.tolist() == grid
    torch.testing.assert_close(patches, expected[0])


def test_positions_are_those_of_transformers(engine, reference):
    chat = user(A, CLIP, "and a clip that is longer than it is wide", [png(56, 56)] * 30, B, "?")
    request, inputs = engine.request(chat), reference.inputs(chat)
    assert request.token_ids.tolist() == inputs["input_ids"][0].tolist()
    assert np.array_equal(request.positions, reference.model.model.get_rope_index(**inputs)[0][:, 0].T)


@pytest.mark.parametrize(("shards", "chunk"), [(1, 4096), (2, 100), (3, 171)])
def test_log_probabilities_are_those_of_transformers(make_engine, reference, monkeypatch, shards, chunk):
    engine, passes = make_engine(num_shard=shards, max_batch_prefill_tokens=chunk), []
    step = engine.ranks.step
    monkeypatch.setattr(engine.ranks, "step", lambda plan: passes.append(len(plan.encode_images)) or step(plan))
    assert_batch_agrees(engine, [user(CLIP, "What happens?"), user(B, CLIP[::-1], "and", CLIP[:1], A)], reference)
    assert chunk == 4096 or max(passes) <= 2  # a pair of frames and a picture, never a whole clip
    engine.close()
