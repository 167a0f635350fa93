"""LoRA adapters against PEFT's merged models."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from deployments.cli.verify.reference import Reference
from engine.checkpoint.adapters import read_adapters
from engine.errors import RequestError, SetupError
from engine.local import EngineConfig
from tests.support.adapters import merged, write_adapter
from tests.support.agreement import assert_agrees, assert_batch_agrees, greedy
from tests.support.chats import CHATS
from tests.support.checkpoints import edit_json, load
from tests.support.quantized import write_quantized

CHAT = CHATS["one image"]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    everything = {"target_modules": "all-linear", "r": 4, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"qkv": 3}}
    some = {"target_modules": ["v_proj", "proj", "mlp.2"], "r": 6, "use_rslora": True}  # the convolution too
    return {
        name: write_adapter(tiny, tmp_path_factory.mktemp(name), **options)
        for name, options in (("all", everything), ("some", some))
    }


def flag(adapters):
    return tuple(f"{name}={folder}" for name, folder in adapters.items())


@pytest.mark.parametrize(
    "config",
    [{}, {"num_shard": 3, "cuda_graphs": (4,)}, {"num_shard": 5, "attention_backend": "torch", "speculate": 2}],
)
def test_adapters_share_a_batch_but_no_cache(make_engine, tiny, reference, adapters, config):
    engine = make_engine(lora_adapters=flag(adapters), max_batch_prefill_tokens=200, **config)
    references = {None: reference} | {name: merged(tiny, folder) for name, folder in adapters.items()}
    for again in (False, True):
        completions = engine.generate([engine.request(CHAT, greedy(4, adapter_id=name)) for name in references])
        for completion, expected in zip(completions, references.values(), strict=True):
            assert_agrees(completion, CHAT, expected)
            assert bool(completion.cached_tokens) == again
    assert len({completion.outputs[0].logprob for completion in completions}) == 3


def test_over_quantized_weights(tiny, adapters, tmp_path):
    stored, plain = write_quantized("gptq in activation order", tiny, tmp_path)
    engine = load(stored, num_shard=2, lora_adapters=flag(adapters))
    assert_batch_agrees(engine, [CHAT], merged(plain, adapters["all"]), greedy(3, adapter_id="all"))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_on_the_later_families(make_engine, standin, tmp_path, family):
    write_adapter(standin(family), tmp_path, target_modules="all-linear")
    engine = make_engine(family, num_shard=2, lora_adapters=(f"a={tmp_path}",))
    plain, adapted = engine.generate(
        [engine.request(CHATS["several images"], greedy(3, adapter_id=a)) for a in (None, "a")]
    )
    assert_agrees(adapted, CHATS["several images"], merged(standin(family), tmp_path))
    assert_agrees(plain, CHATS["several images"], Reference(standin(family)))


def test_a_pickled_adapter_with_the_names_of_older_transformers(make_engine, tiny, adapters, tmp_path):
    shutil.copy(adapters["all"] / "adapter_config.json", tmp_path)
    tensors = load_file(adapters["all"] / "adapter_model.safetensors")
    old = {k.replace("model.language_model", "model").replace("model.visual", "visual"): v for k, v in tensors.items()}
    torch.save(old, tmp_path / "adapter_model.bin")
    engine = make_engine(lora_adapters=(f"old={tmp_path}",))
    assert_batch_agrees(engine, [CHAT], merged(tiny, adapters["all"]), greedy(2, adapter_id="old"))
    with pytest.raises(RequestError, match="no adapter 'new'; --lora-adapters has old"):
        engine.request(CHAT, greedy(adapter_id="new"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["merger"]}, r"holds .*visual\.merger\.ln_q.* cannot be applied"),
        ({"bias": "lora_only"}, r"holds .*q_proj.*bias"),
        ({"target_modules": ["q_proj", "lm_head"]}, "holds .*lm_head"),
        ({"target_modules": ["embed_tokens"]}, "holds .*embed_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa had changed"),
    ],
)
def test_what_cannot_be_applied_is_refused(tiny, spec, tmp_path, options, message):
    write_adapter(tiny, tmp_path, **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(SetupError, match=f"The adapter x cannot be used: .*{message}"):
        read_adapters((f"x={tmp_path}",), spec)


def test_other_mistakes_are_named(tiny, standin, adapters, tmp_path):
    def problem(model, *given):
        with pytest.raises(SetupError) as raised:
            read_adapters(given, EngineConfig(str(model), lora_adapters=given).read_spec())
        return str(raised.value)

    assert "for another model" in problem(standin("tiny7"), *flag(adapters))
    assert "a name of its own" in problem(tiny, f"a={adapters['all']}", f"a={adapters['some']}")
    assert "has no adapter_config.json" in problem(tiny, f"a={tiny}")
    assert f"is an adapter, not a model: give {tiny} as --model-id" in problem(adapters["all"])
    folder = shutil.copytree(adapters["some"], tmp_path / "half")
    tensors = load_file(adapters["some"] / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[1:]), folder / "adapter_model.safetensors")
    assert "is not a pair of rank 6" in problem(tiny, f"a={folder}")
    edit_json(folder / "adapter_config.json", peft_type="IA3")
    assert "IA3, not LORA" in problem(tiny, f"a={folder}")
