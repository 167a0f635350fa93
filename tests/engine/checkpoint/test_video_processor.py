"""The video processor's files, against transformers' `sample_frames` and `resize`."""

import importlib
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from deployments.cli.verify.reference import Reference
from engine.checkpoint.families import read_spec
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.media.base import MediaPolicy, Sizing
from engine.media.video.file import VideoFile
from engine.media.video.frames import Timing, Video
from engine.planning.sizes import largest_step
from tests.support.agreement import assert_batch_agrees, greedy
from tests.support.api import local_api
from tests.support.chats import png, user
from tests.support.checkpoints import load
from tests.support.videos import encoded, panning, send, video_part

PUBLISHED = Path(__file__).parents[4] / "shared/data/checkpoints"
QWEN3 = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}, "video_processor_type": "Qwen3VLVideoProcessor"}
ROOMY = MediaPolicy(context_tokens=10**7)
CLIPS = [(40, 10), (35, 10), (3, 30), (91, 24), (1000, 30), (54000, 30)]  # frames, and their rate
SIZES = [(128, 128), (1920, 1080), (360, 640), (100, 20), (3840, 2160)]


class Header(Video):
    """A video of which nothing is ever decoded."""

    def __init__(self, vision, total, rate, size, policy=ROOMY):
        super().__init__(vision, "here", policy)
        self.size, self.chosen = size, self.choose_frames(range(total), total / rate, Timing())
        self.plan(Sizing(), 0)

    def frames(self):
        raise NotImplementedError


def vision_of(folder, **flags):
    return EngineConfig(str(folder), **flags).read_spec().vision


@pytest.fixture(scope="module")
def qwen2_processor():
    """Imports transformers' processor without torchvision, which choosing frames and sizes does not need."""
    name = "transformers.models.qwen2_vl.video_processing_qwen2_vl"
    absent = (
        "torchvision",
        "torchvision.transforms",
        "torchvision.transforms.v2",
        "torchvision.transforms.v2.functional",
    )
    with mock.patch.dict(sys.modules, dict.fromkeys(absent, mock.MagicMock())):
        return importlib.import_module(name).Qwen2VLVideoProcessor


def assert_as_in_transformers(vision, processor):
    side, depth = processor.patch_size * processor.merge_size, processor.temporal_patch_size
    for (total, rate), (width, height) in product(CLIPS, SIZES):
        options = {"num_frames": processor.num_frames, "fps": processor.fps}
        chosen = processor.sample_frames(VideoMetadata(total, fps=rate), **options).tolist()
        frames = torch.empty(1, len(chosen), 3, height, width, device="meta")
        with mock.patch.object(BaseVideoProcessor, "resize", lambda self, image, size, resample: size):
            size = processor.resize(frames, processor.size, None, side, depth, processor.cap_pixels_per_frame)
        ours = Header(vision, total, rate, (width, height))
        assert (ours.chosen, ours.processed_size) == (chosen, (size.width, size.height)), (total, width, height)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fps": 1},
        {"fps": 0.7, "min_frames": 5},
        {"fps": None, "max_frames": 33},
        {"fps": None, "num_frames": 7},
        {"max_frames": 6},
        {"size": {"shortest_edge": 4096, "longest_edge": 32768}},
        {"size": {"shortest_edge": 1_000_000, "longest_edge": 60_000_000}},
        {"size": ...},
        {"max_pixels": 8192},
        {"cap_pixels_per_frame": True},
        {"cap_pixels_per_frame": True, "max_video_tokens": 100},
    ],
    ids=str,
)
def test_frames_and_sizes_are_those_of_qwen3s_processor(changed, settings):
    folder = changed("qwen3_vl", video_preprocessor_config=QWEN3 | settings)
    assert_as_in_transformers(vision_of(folder), Qwen3VLVideoProcessor.from_pretrained(folder))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fps": 0.7, "min_frames": 5, "max_frames": 33},
        {"fps": None, "num_frames": 2},
        {"min_pixels": 3136, "max_pixels": 200704, "size": {"shortest_edge": 50176, "longest_edge": 602112}},
        {"cap_pixels_per_frame": True, "max_video_tokens": 8000, "min_pixels": 3136},
    ],
    ids=str,
)
def test_frames_and_sizes_are_those_of_qwen2s_processor(changed, qwen2_processor, settings):
    folder = changed("qwen2_5_vl", video_preprocessor_config={"do_sample_frames": True, "fps": 2} | settings)
    assert_as_in_transformers(vision_of(folder), qwen2_processor.from_pretrained(folder))


@pytest.mark.parametrize("name", ["Qwen3-VL-Instruct-small", "Qwen3-VL-30B-A3B-Thinking", "Qwen3-VL-Embedding-8B"])
def test_the_published_files(name):
    if not (folder := PUBLISHED / name).exists():
        pytest.skip("The published configs are not here.")
    assert_as_in_transformers(read_spec(folder).vision, Qwen3VLVideoProcessor.from_pretrained(folder))


@pytest.fixture(scope="module")
def clip():
    file = encoded(panning(40, 128, 128), rate=10)

    def read(vision, sizing=None, policy=None, **timing):
        video = VideoFile(file, vision, "here", sizing or Sizing(), Timing(**timing), policy or MediaPolicy())
        assert sum(span.num_tokens for span in video.decode()) == video.num_tokens
        return len(video.chosen), video.processed_size[0], video.num_tokens

    return read


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (8, 128, 64)),
        ({"fps": 1}, (4, 128, 32)),
        ({"max_frames": 6}, (6, 128, 48)),
        ({"size": {"shortest_edge": 4096, "longest_edge": 32768}}, (8, 64, 16)),
        ({"do_sample_frames": False}, (40, 128, 320)),
        ({"do_resize": False, "size": {"shortest_edge": 4096, "longest_edge": 32768}}, (8, 128, 64)),
    ],
    ids=str,
)
def test_a_file_of_40_frames(changed, clip, settings, expected):
    assert clip(vision_of(changed("qwen3_vl", video_preprocessor_config=QWEN3 | settings))) == expected


def test_without_the_file_the_rules_are_those_of_qwen_vl_utils(standin, clip):
    assert clip(vision_of(standin("qwen3_vl"))) == (8, 384, 576)


def test_the_nested_processor_wins_over_its_own_file(changed):
    nested = {"video_processor": QWEN3 | {"fps": 1}}
    folder = changed("qwen3_vl", video_preprocessor_config=QWEN3 | {"fps": 5}, processor_config=nested)
    assert_as_in_transformers(vision_of(folder), Qwen3VLVideoProcessor.from_pretrained(folder))


def test_qwen2s_processor_leaves_the_choice_of_frames_to_the_server(changed, clip):
    saved = {"do_sample_frames": False, "fps": None, "size": {"shortest_edge": 3136, "longest_edge": 12845056}}
    assert clip(vision_of(changed("qwen2_5_vl", video_preprocessor_config=saved))) == (8, 140, 100)


def test_requests_and_flags_overrule_the_file(changed, clip):
    small = {"fps": 1, "max_frames": 6, "size": {"shortest_edge": 4096, "longest_edge": 32768}}
    vision = vision_of(changed("qwen3_vl", video_preprocessor_config=QWEN3 | small))
    assert clip(vision)[:2] == (4, 64)
    assert clip(vision, policy=MediaPolicy(video_fps=2))[0] == 6
    assert clip(vision, policy=MediaPolicy(video_fps=2), fps=1.25)[0] == 5
    assert clip(vision, fps=5, max_frames=12)[0] == 12
    assert clip(vision, min_frames=10)[0] == clip(vision, nframes=10)[0] == 10
    assert clip(vision, do_sample_frames=False)[0] == 40
    assert clip(vision, policy=MediaPolicy(max_video_frames=2))[0] == 2
    assert clip(vision, Sizing(max_pixels=96 * 96))[1] == clip(vision, Sizing(total_pixels=2 * 96 * 96))[1] == 96
    assert clip(vision, Sizing(min_pixels=256 * 256))[1] == clip(vision, Sizing(resized=(256, 256)))[1] == 256

    unsampled = vision_of(changed("qwen3_vl", video_preprocessor_config=QWEN3 | {"do_sample_frames": False}))
    assert clip(unsampled, fps=1)[0] == 4
    assert clip(unsampled, do_sample_frames=True)[0] == 8
    assert clip(unsampled, policy=MediaPolicy(max_video_frames=10))[0] == 10


@pytest.mark.parametrize(("flags", "frames"), [({}, 4), ({"video_fps": 2}, 8)])
def test_the_server_takes_the_files_rate_unless_its_flag_is_given(changed, flags, frames):
    engine = load(changed("qwen3_vl", video_preprocessor_config=QWEN3 | {"fps": 1}))
    with local_api(engine, **flags) as api:
        [video] = send(api, video_part(encoded(panning(40, 128, 128), rate=10))).json()["media"]
    assert (video["frames"], video["processed_width"], video["tokens"]) == (frames, 128, 8 * frames)


def test_a_clip_still_shrinks_to_fit_the_context(changed):
    vision = vision_of(changed("qwen3_vl", video_preprocessor_config=QWEN3))
    assert Header(vision, 1000, 30, (1920, 1080)).num_tokens > 4096
    assert 3000 < Header(vision, 1000, 30, (1920, 1080), replace(ROOMY, context_tokens=4096)).num_tokens < 4096


@pytest.mark.parametrize(("max_pixels", "side"), [(None, 1024), (512 * 512, 512)])
def test_the_plan_has_room_for_the_largest_frame(changed, max_pixels, side):
    videos = QWEN3 | {"size": {"shortest_edge": 4096, "longest_edge": 2 * 1024 * 1024}}
    folder = changed("qwen3_vl", preprocessor_config={"max_pixels": 65536}, video_preprocessor_config=videos)
    config = EngineConfig(str(folder), max_pixels=max_pixels, max_batch_prefill_tokens=64)
    video = Header(config.read_spec().vision, 2, 1, (2048, 2048))
    assert video.processed_size == (side, side)
    assert largest_step(config, config.read_spec()).image_tokens == video.num_tokens


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_vl", QWEN3 | {"size": {"shortest_edge": 4096, "longest_edge": 32768}}),
        ("qwen3_vl", QWEN3 | {"image_mean": [0.1, 0.2, 0.9], "image_std": [0.2, 0.3, 0.4], "resample": 0}),
        ("qwen2_5_vl", {"min_pixels": 3136, "max_pixels": 6272, "do_normalize": False}),
    ],
)
def test_the_answer_agrees_with_transformers(changed, family, settings):
    folder = changed(family, video_preprocessor_config=settings)
    chat = user(png(64, 64), [png(100, 150, seed) for seed in range(5)], "What moves?")
    assert_batch_agrees(load(folder), [chat], Reference(folder), greedy(2))


def test_a_rate_beside_a_count_stops_the_start(changed):
    folder = changed("qwen3_vl", video_preprocessor_config=QWEN3 | {"fps": 2, "num_frames": 8})
    with pytest.raises(SetupError, match=r"video_preprocessor_config\.json, fps and num_frames"):
        load(folder)
