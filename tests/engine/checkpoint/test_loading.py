import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from deployments.cli.verify.reference import Reference
from engine.checkpoint.families import read_spec
from engine.checkpoint.spec import GenerationDefaults
from engine.checkpoint.weights import Weights
from engine.errors import SetupError
from tests.support.agreement import assert_batch_agrees
from tests.support.chats import CHATS, png, user
from tests.support.checkpoints import edit_json, load


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def as_single_file(folder, **changes):
    """Rewrites the weights as one file. A change to None removes a tensor."""
    tensors = {}
    for path in folder.glob("model*.safetensors*"):
        tensors |= {k: v.clone() for k, v in load_file(path).items()} if path.suffix == ".safetensors" else {}
        path.unlink()
    save_file({k: v for k, v in (tensors | changes).items() if v is not None}, folder / "model.safetensors")


def test_a_single_file(folder, reference):
    as_single_file(folder)
    assert_batch_agrees(load(folder, num_shard=2), [CHATS["one image"]], reference)


@pytest.mark.parametrize("original_names", [True, False])
def test_what_transformers_saves_today(tmp_path, reference, original_names):
    reference.model.save_pretrained(tmp_path, save_original_format=original_names)
    reference.tokenizer.save_pretrained(tmp_path)
    reference.images.save_pretrained(tmp_path)
    assert "text_config" in json.loads((tmp_path / "config.json").read_text())
    assert_batch_agrees(load(tmp_path), [CHATS["multi-turn"]], reference)


def test_a_head_in_the_files_wins_over_a_tied_config(folder, spec):
    head = torch.randn(spec.text.vocab_size, spec.text.hidden_size, generator=torch.manual_seed(0)) / 8
    as_single_file(folder, **{"lm_head.weight": head.bfloat16()})
    assert_batch_agrees(load(folder), [CHATS["text"]], Reference(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.self_attn.k_proj.bias": None}, r"lacks model\.layers\.1\.self_attn\.k_proj\.bias"),
        ({"visual.blocks.7.attn.proj.bias": torch.zeros(3)}, r"does not use: visual\.blocks\.7\.attn\.proj\.bias"),
        ({"model.norm.weight": torch.zeros(3)}, r"model\.norm\.weight is \[3\] and should be \[192\]"),
    ],
)
def test_a_wrong_weight_is_named(folder, changes, message):
    as_single_file(folder, **changes)
    with pytest.raises(SetupError, match=message):
        load(folder)


def test_an_untied_model_needs_its_head(folder):
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(SetupError, match=r"lacks lm_head\.weight"):
        load(folder)


def test_a_cut_off_file_is_named(folder):
    path = folder / "model-00002-of-00002.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SetupError, match=f"{path.name} is cut off"):
        load(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "preprocessor_config.json", "tokenizer.json", "model-00001-of-00002.safetensors"]
)
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(SetupError, match=f"has no {name}"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "llama"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "3-bit GPTQ"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, "8-bit bitsandbytes"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4, "mrope_section": [2, 3, 3]}}, "dynamic"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 1]}}, "mrope_section"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "sliding-window"),
        ({"vocab_size": None}, "vocab_size"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SetupError, match=message):
        read_spec(folder)


def test_generation_defaults(folder):
    assert read_spec(folder).generation == GenerationDefaults(temperature=0.01, top_p=0.001, top_k=1)
    (folder / "generation_config.json").unlink()
    spec = read_spec(folder)
    assert spec.generation.temperature == 0
    assert spec.eos_token_ids == {json.loads((folder / "config.json").read_text())["eos_token_id"]}


def test_start_up_pixel_limits_take_effect(tiny):
    limits = {"min_pixels": 9 * 784, "max_pixels": 20 * 784}
    assert_batch_agrees(load(tiny, **limits), [user(png(400, 300), png(20, 30))], Reference(tiny, **limits))


def test_shards_read_only_their_own_slices(standin, monkeypatch):
    name, shapes, read = "model.layers.0.mlp.down_proj.weight", [], Weights.read

    def spy(self, asked, *args):
        tensor = read(self, asked, *args)
        shapes.extend([tuple(tensor.shape)] if asked == name else [])
        return tensor

    monkeypatch.setattr(Weights, "read", spy)
    load(standin("tiny7"), num_shard=3)
    assert shapes == [(448, 384), (448, 384), (448, 332)]


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(SetupError, match="is not a folder"):
        load(tmp_path / "absent")
