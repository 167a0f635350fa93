"""The image processor's files, against transformers' reading of them."""

import io

import PIL.Image
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from deployments.cli.verify.reference import Reference
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.media.images import ImageFile
from tests.support.agreement import assert_batch_agrees, greedy
from tests.support.chats import png, user
from tests.support.checkpoints import load

NO_LIMITS = {"min_pixels": ..., "max_pixels": ...}
MIXED = {"min_pixels": 3136, "max_pixels": 200704, "shortest_edge": 56, "longest_edge": 2240}


def tokens(folder, file, **flags):
    return ImageFile(file, EngineConfig(str(folder), **flags).read_spec().vision, "here").num_tokens


def tokens_in_transformers(folder, file, **limits):
    processor = Qwen2VLImageProcessorPil.from_pretrained(folder, **limits)
    return int(processor(images=[PIL.Image.open(io.BytesIO(file))])["image_grid_thw"][0].prod()) // 4


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_pixels": 50176},
        {"min_pixels": 50176, "size": None},
        {"size": {"shortest_edge": 12544, "longest_edge": 100352}},
        {"size": {"shortest_edge": 12544, "longest_edge": 100352}, "max_pixels": 50176, "min_pixels": None},
        {"size": MIXED, "min_pixels": 12544, "max_pixels": 50176},
        {"size": {"shortest_edge": 12544, "max_pixels": 1}, "max_pixels": 50176},
        {"do_resize": False, "min_pixels": 12544, "max_pixels": 50176},
    ],
    ids=str,
)
def test_pixel_limits_are_those_of_transformers(changed, settings):
    folder = changed(preprocessor_config=NO_LIMITS | settings)
    for file in (png(28, 56), png(448, 448), png(1400, 1120)):
        assert tokens(folder, file) == tokens_in_transformers(folder, file)


@pytest.mark.parametrize(
    ("size", "named"),
    [
        (MIXED, "min_pixels.*max_pixels.*shortest_edge.*longest_edge"),
        ({"shortest_edge": 56, "max_pixels": 200704}, "shortest_edge.*max_pixels"),
        ({"min_pixels": 3136, "max_pixels": 200704, "longest_edge": 2240}, "longest_edge"),
        ({"longest_edge": 2240}, "longest_edge"),
        ({"height": 448, "width": 448}, "height and width"),
        (448, "size is 448"),
    ],
    ids=str,
)
def test_a_size_that_transformers_refuses_stops_the_start(changed, size, named):
    folder = changed(preprocessor_config=NO_LIMITS | {"size": size})
    with pytest.raises(ValueError, match="size"):
        tokens_in_transformers(folder, png(448, 448))
    with pytest.raises(SetupError, match=rf"preprocessor_config\.json, .*{named}"):
        load(folder)


def test_lengths_in_place_of_areas_stop_the_start_though_transformers_makes_one_token_of_a_picture(changed):
    folder = changed(preprocessor_config=NO_LIMITS | {"size": {"shortest_edge": 56, "longest_edge": 2240}})
    assert tokens_in_transformers(folder, png(448, 448)) == 1
    with pytest.raises(SetupError, match="longest_edge is 2240"):
        load(folder)


def test_both_flags_settle_a_mixed_size(changed):
    folder, file = changed(preprocessor_config=NO_LIMITS | {"size": MIXED}), png(448, 448)
    limits = {"min_pixels": 3136, "max_pixels": 200704}
    assert tokens(folder, file, **limits) == tokens_in_transformers(folder, file, **limits) == 256


def test_two_spellings_that_agree_are_one_size(changed):
    size = {"min_pixels": 3136, "max_pixels": 50176, "shortest_edge": 3136, "longest_edge": 50176}
    assert tokens(changed(preprocessor_config=NO_LIMITS | {"size": size}), png(448, 448)) == 64


@pytest.mark.parametrize(
    "settings",
    [
        {"resample": 0},
        {"do_normalize": False},
        {"do_normalize": None},
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 70, 80]},
        {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 0.5},
    ],
    ids=str,
)
def test_pixels_are_prepared_as_by_transformers(changed, settings):
    folder = changed(preprocessor_config=settings)
    assert_batch_agrees(load(folder), [user(png(100, 70), "What is it?")], Reference(folder), greedy(2))


def test_the_nested_processor_wins_over_its_own_file(changed):
    nested = {"image_processor": {"size": {"shortest_edge": 3136, "longest_edge": 50176}}}
    folder, file = changed(processor_config=nested), png(448, 448)
    assert tokens(folder, file) == tokens_in_transformers(folder, file) == 64


@pytest.mark.parametrize("file", ["preprocessor_config", "video_preprocessor_config"])
@pytest.mark.parametrize(
    "settings",
    [
        {"merge_size": 1},
        {"patch_size": 16},
        {"temporal_patch_size": 1},
        {"max_pixels": "1003520"},
        {"max_pixels": 0},
        {"min_pixels": 9000, "max_pixels": 8000},
        {"image_mean": [0.5, 0.5]},
        {"image_std": [0.5, 0, 0.5]},
        {"do_rescale": "false"},
        {"resample": "bicubic"},
    ],
    ids=str,
)
def test_a_value_that_cannot_be_followed_is_named(changed, file, settings):
    with pytest.raises(SetupError, match=rf"In {file}\.json, {next(iter(settings))}"):
        load(changed(**{file: settings}))


def test_another_models_processor_is_refused(changed):
    with pytest.raises(SetupError, match="image_processor_type"):
        load(changed(preprocessor_config={"image_processor_type": "CLIPImageProcessor"}))
    with pytest.raises(SetupError, match="video_processor_type"):
        load(changed(video_preprocessor_config={"video_processor_type": "LlavaOnevisionVideoProcessor"}))
