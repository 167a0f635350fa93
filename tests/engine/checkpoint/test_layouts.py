"""Every form in which people save one model gives the same answer."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from engine.errors import SetupError
from tests.support.agreement import greedy
from tests.support.chats import CHATS, png, user
from tests.support.checkpoints import edit_json, load, rewritten, tensors_of

CHAT = [*CHATS["multi-turn"], *user(png(20, 30))]  # the last picture is enlarged to min_pixels
TOWERS = ("model_type", "architectures", "vision_config")


def read(path):
    return json.loads(path.read_text())


def without(path, *keys):
    path.write_text(json.dumps({key: value for key, value in read(path).items() if key not in keys}))


def with_tensors(folder, change, pickled=None):
    tensors = change(tensors_of(folder))
    for path in folder.glob("model*"):
        path.unlink()
    if pickled is None:
        save_file(tensors, folder / "model.safetensors")
    else:
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=pickled)


def nested_names(folder):
    def nested(name):
        return f"model.{name}" if name.startswith("visual.") else name.replace("model.", "model.language_model.")

    with_tensors(folder, lambda tensors: {nested(name): tensor for name, tensor in tensors.items()})


def nested_config(folder, top, inner=None):
    flat = read(folder / "config.json")
    text = {key: value for key, value in flat.items() if key not in TOWERS} | (inner or {})
    edit_json(folder / "config.json", text_config=text, **top)


def rope_parameters(folder):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    edit_json(folder / "config.json", rope_parameters=rope, rope_scaling=None, rope_theta=None)


def template_only_in(folder, name):
    template = read(folder / "chat_template.json")["chat_template"]
    if name != "chat_template.json":
        (folder / "chat_template.json").unlink()
    if name != "tokenizer_config.json":
        without(folder / "tokenizer_config.json", "chat_template")
    if name == "chat_template.jinja":
        (folder / name).write_text(template)


def pixel_limits_as(folder, least, most):
    path = folder / "preprocessor_config.json"
    edit_json(path, size={least: read(path)["min_pixels"], most: read(path)["max_pixels"]})
    without(path, "min_pixels", "max_pixels")


def processor_config(folder):
    images = folder / "preprocessor_config.json"
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": read(images)}))
    images.unlink()


def sharded_pickles(folder):
    tensors = tensors_of(folder) | {"visual.rotary_pos_emb.inv_freq": torch.ones(4)}
    for path in folder.glob("model*"):
        path.unlink()
    where = {name: f"pytorch_model-{i % 2}.bin" for i, name in enumerate(tensors)}
    for file in set(where.values()):
        torch.save({name: tensors[name] for name in where if where[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": where}))


def stale_index(folder):
    index = (folder / "model.safetensors.index.json").read_text()
    with_tensors(folder, dict)
    (folder / "model.safetensors.index.json").write_text(index)


def only_the_head(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()}


def untied_copy(folder):
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})


def byte_order_marks(folder):
    for name in ("config.json", "preprocessor_config.json", "generation_config.json", "chat_template.json"):
        (folder / name).write_text((folder / name).read_text().replace("\n", "\r\n"), "utf-8-sig")


FORMS = {
    "nested names": nested_names,
    "null sizes beside a nested config": lambda f: nested_config(f, {"hidden_size": None, "rope_scaling": None}),
    "stale sizes beside a nested config": lambda f: nested_config(f, {"hidden_size": 8192, "rope_theta": 1e6}),
    "tied at the top only": lambda f: nested_config(f, {}, {"tie_word_embeddings": False}),
    "tied in the text config only": lambda f: nested_config(f, {"tie_word_embeddings": False}),
    "tied, and saved as the head": lambda f: with_tensors(f, only_the_head),
    "untied, with a copy": untied_copy,
    "rope of the default type": lambda f: edit_json(
        f / "config.json", rope_scaling={"type": "default", "rope_type": "default", "mrope_section": [2, 3, 3]}
    ),
    "rope_parameters": rope_parameters,
    "chat_template.jinja": lambda f: template_only_in(f, "chat_template.jinja"),
    "chat_template.json": lambda f: template_only_in(f, "chat_template.json"),
    "the tokenizer's template": lambda f: template_only_in(f, "tokenizer_config.json"),
    "size with pixels": lambda f: pixel_limits_as(f, "min_pixels", "max_pixels"),
    "size with edges": lambda f: pixel_limits_as(f, "shortest_edge", "longest_edge"),
    "processor_config.json": processor_config,
    "float32": lambda f: with_tensors(f, lambda tensors: {name: t.float() for name, t in tensors.items()}),
    "a pickle": lambda f: with_tensors(f, dict, pickled=True),
    "a pickle from before zip files": lambda f: with_tensors(f, dict, pickled=False),
    "sharded pickles, with a buffer": sharded_pickles,
    "an index of files that are gone": stale_index,
    "saved on Windows": byte_order_marks,
}


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """With pixel limits that are not the defaults, and that both take effect."""
    folder = rewritten(tiny, tmp_path_factory.mktemp("base") / "model")
    edit_json(folder / "preprocessor_config.json", min_pixels=6 * 784, max_pixels=15 * 784)
    return folder, load(folder).chat(CHAT, greedy(2))


@pytest.mark.parametrize("form", FORMS)
def test_each_form(base, tmp_path, form):
    folder, expected = rewritten(base[0], tmp_path / "model"), base[1]
    FORMS[form](folder)
    completion = load(folder).chat(CHAT, greedy(2))
    assert (completion.prompt_tokens, completion.token_ids) == (expected.prompt_tokens, expected.token_ids)
    assert [o.logprob for o in completion.outputs] == pytest.approx([o.logprob for o in expected.outputs], abs=1e-4)


def test_a_pickle_runs_no_code_and_a_cut_off_one_is_named(tiny, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = rewritten(tiny, tmp_path / "model")
    with_tensors(folder, lambda tensors: tensors | {"extra": Code()}, pickled=True)
    with pytest.raises(SetupError, match="could run code"):
        load(folder)
    assert not (tmp_path / "ran").exists()
    (folder / "pytorch_model.bin").write_bytes((folder / "pytorch_model.bin").read_bytes()[:100_000])
    with pytest.raises(SetupError, match=r"pytorch_model\.bin is cut off"):
        load(folder)
