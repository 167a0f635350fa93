"""Vectors, scores and prompt log-probabilities against transformers' hidden states and logits."""

import io
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import ColQwen2ForRetrieval

from deployments.cli.verify.reference import Reference
from engine.config import EngineConfig
from engine.errors import RequestError, SetupError
from engine.local import Options
from engine.output.readouts import prompt_logprobs
from engine.prompt.retrieval import embedding_chat, late_interaction_chat, rerank_chat
from tests.support import retrieval
from tests.support.adapters import merged, write_adapter
from tests.support.agreement import TOLERANCE, assert_agrees, assert_nothing_is_held, greedy
from tests.support.chats import CHATS, A, B, png, user
from tests.support.checkpoints import edit_json, load, rewritten, tensors_of

CONFIGS = [{}, {"num_shard": 3, "max_batch_prefill_tokens": 23}]
FRAMES = [png(64, 96, seed) for seed in range(4)]


@pytest.fixture(scope="module")
def embedder(standin, tmp_path_factory):
    return retrieval.write_embedder(standin("qwen3_vl"), tmp_path_factory.mktemp("embedder") / "model")


@pytest.fixture(scope="module")
def colqwen(tiny, tmp_path_factory):
    return retrieval.write_colqwen(tiny, tmp_path_factory.mktemp("colqwen"))


def assert_same_directions(ours, theirs):
    assert ours.shape == theirs.shape
    assert (torch.tensor(ours) * theirs).sum(dim=1).tolist() == pytest.approx([1] * len(ours), abs=1e-5)


@pytest.mark.parametrize("config", CONFIGS)
def test_embeddings_alone_and_from_the_prefix_cache(standin, embedder, config):
    engine, reference = load(embedder, task="embed", **config), Reference(standin("qwen3_vl"), **retrieval.QWEN_PIXELS)
    cases = [  # each as it is given, and as Qwen's own code arranges it
        (embedding_chat(["A cat."]), (["A cat."],)),
        (embedding_chat(["Words", A, FRAMES], " Find the page "), ([FRAMES, A, "Words"], "Find the page.")),
        (embedding_chat([B], "Which one?"), ([B], "Which one?")),
        (embedding_chat([""]), (["NULL"],)),
    ]
    expected = [retrieval.embedding(reference, *arranged)[None] for _, arranged in cases]
    for _ in range(2):
        for ours, theirs in zip(engine.pool([chat for chat, _ in cases]), expected, strict=True):
            assert_same_directions(ours, theirs)
    assert engine.scheduler.counts.cached_tokens > 200
    assert_nothing_is_held(engine)


def test_a_model_with_recurrent_layers_and_an_adapter(standin, tmp_path):
    write_adapter(standin("qwen3_5"), tmp_path / "adapter", target_modules="all-linear")
    folder = retrieval.write_embedder(standin("qwen3_5"), tmp_path / "model")
    engine = load(folder, task="pooling", lora_adapters=(f"a={tmp_path / 'adapter'}",))
    [ours] = engine.pool([embedding_chat([A, "Words"])], Options(adapter_id="a"))
    assert_same_directions(
        ours, retrieval.embedding(merged(standin("qwen3_5"), tmp_path / "adapter"), [A, "Words"])[None]
    )


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"], ids=["tied", "untied"])
def test_a_rerankers_score_is_yes_against_no(standin, tmp_path, family):
    folder = retrieval.write_reranker(standin(family), tmp_path / "model")
    reference, pairs = Reference(folder, **retrieval.QWEN_PIXELS), [(["Cats?"], [A]), ([B, "Like this"], ["Dogs."])]
    expected = [retrieval.relevance(reference, *pair) for pair in pairs]
    assert abs(expected[0] - expected[1]) > 0.01
    as_in_vllm = '{"architectures": ["Qwen3VLForSequenceClassification"], "classifier_from_token": ["no", "yes"]}'
    words = reference.model.lm_head.weight.data[reference.tokenizer.convert_tokens_to_ids(["yes", "no"])]
    converted = rewritten(folder, tmp_path / "converted", tensors_of(folder) | {"score.weight": words[1:] - words[:1]})
    for engine, wanted in [
        (load(folder, task="rerank", num_shard=2), expected),
        (load(folder, hf_overrides=as_in_vllm), expected),
        (load(converted, task="rerank"), [1 - score for score in expected]),
    ]:
        scores = engine.pool([rerank_chat(*pair) for pair in pairs])
        assert [score.item() for score in scores] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(("family", "config"), [("tiny", CONFIGS[1]), ("qwen2_5_vl", {})])
@torch.inference_mode()
def test_colqwen_in_each_layout_follows_that_layouts_library(standin, references, tmp_path, family, config):
    reference, colqwen = references(family), retrieval.write_colqwen(standin(family), tmp_path)
    model, picture = ColQwen2ForRetrieval.from_pretrained(colqwen[0]), PIL.Image.open(io.BytesIO(A))

    def by_transformers(text, picture=None):
        inputs = retrieval.colqwen_inputs(reference, text, picture)
        return model(**inputs | ({"pixel_values": inputs["pixel_values"][None]} if picture else {})).embeddings[0]

    def by_colpali_engine(text, picture=None):
        """It projects the hidden states of the unchanged backbone, which numbers image tokens by row and column."""
        inputs, reference.model.model.rope_deltas = retrieval.colqwen_inputs(reference, text, picture), None
        kinds = (inputs["input_ids"] == reference.model.config.image_token_id).int()
        hidden = reference.model.model(**inputs, mm_token_type_ids=kinds).last_hidden_state[0]
        return F.normalize(model.embedding_proj_layer(hidden), dim=1)

    padding = "<|endoftext|>" * 10
    libraries = [(by_transformers, f"Query: Total due?{padding}\n"), (by_colpali_engine, f"Total due?{padding}")]
    for folder, (library, query) in zip(colqwen, libraries, strict=True):
        engine = load(folder, **config)
        chats = [late_interaction_chat(engine.spec.pooling, parts) for parts in (["Total due?"], [A], [A])]
        expected = [library(query), *[library(retrieval.PAGE, picture)] * 2]
        for ours, theirs in zip(engine.pool(chats), expected, strict=True):
            assert_same_directions(ours, theirs)
        assert_nothing_is_held(engine)


def test_a_colqwen_adapter_changes_the_projection_too(colqwen, tmp_path):
    a, b = torch.randn(4, 192, generator=torch.manual_seed(0)) / 14, torch.randn(128, 4)
    (adapter := tmp_path / "adapter").mkdir()
    halves = {f"base_model.model.custom_text_proj.lora_{half}.weight": matrix for half, matrix in (("A", a), ("B", b))}
    save_file(halves, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    tensors = load_file(colqwen[1] / "model.safetensors")
    tensors["custom_text_proj.weight"] += b @ a
    engine = load(colqwen[1], lora_adapters=(f"a={adapter}",))
    chats = [late_interaction_chat(engine.spec.pooling, [A])]
    [expected] = load(rewritten(colqwen[1], tmp_path / "merged", tensors)).pool(chats)
    assert_same_directions(engine.pool(chats, Options(adapter_id="a"))[0], torch.tensor(expected))
    assert not np.allclose(engine.pool(chats)[0], expected, atol=0.01)


def test_truncation_cuts_the_text_and_keeps_the_picture_and_the_ending(standin, embedder):
    engine, reference = load(embedder, task="embed"), Reference(standin("qwen3_vl"), **retrieval.QWEN_PIXELS)
    length = len(engine.request(embedding_chat([A, "abcde"])).token_ids)
    [ours] = engine.pool([replace(embedding_chat([A, "abcde" + "f" * 10**6]), truncate=length)])
    assert_same_directions(ours, retrieval.embedding(reference, [A, "abcde"])[None])
    assert len(engine.request(replace(embedding_chat([A, "abcde"]), truncate=length - 5)).token_ids) == length - 5
    with pytest.raises(RequestError, match="never cut"):
        engine.request(replace(embedding_chat([A, "abcde"]), truncate=length - 6))


def test_a_task_that_does_not_fit_the_checkpoint_is_named(tiny, embedder, colqwen, engine, tmp_path):
    for folder, config, message in [
        (embedder, {}, "lacks lm_head.weight. If it is an embedding model, add --task embed"),
        (embedder, {"task": "rerank"}, "needs lm_head.weight"),
        (tiny, {"task": "rerank"}, "the token 'yes'"),
        (tiny, {"task": "token-embed"}, "lacks custom_text_proj"),
        (tiny, {"task": "embed", "speculate": 2}, "--speculate is for generating text"),
        (colqwen[0], {"task": "embed"}, "needs token-embed"),
    ]:
        with pytest.raises(SetupError, match=message):
            load(folder, **config)
    with pytest.raises(RequestError, match="generates text"):
        engine.pool([embedding_chat(["a"])])
    edit_json(rewritten(tiny, tmp_path / "model") / "config.json", classifier_from_token=["bad", "good"])
    with pytest.raises(SetupError, match="classifier_from_token"):
        EngineConfig(str(tmp_path / "model"), task="rerank").read_spec()


@pytest.mark.parametrize(
    ("family", "config"),
    [("tiny", {}), ("qwen3_5", {"num_shard": 2, "max_batch_prefill_tokens": 17, "speculate": 2, "max_batch_size": 3})],
)
@torch.inference_mode()
def test_prompt_logprobs_beside_other_requests_and_despite_the_cache(make_engine, references, family, config):
    engine, reference, chat = make_engine(family, **config), references(family), CHATS["one image"]
    engine.chat(chat, greedy(1))
    requests = [engine.request(user("Other"), greedy(20)), engine.request(chat, greedy(3, prompt_logprobs=2))]
    other, completion = engine.generate(requests)
    assert_agrees(other, user("Other"), reference)
    assert_agrees(completion, chat, reference)
    reference.model.model.rope_deltas = None
    expected = reference.model(**reference.inputs(chat)).logits[0, :-1].log_softmax(dim=1)
    for ours, row in zip(prompt_logprobs(requests[1], completion.outputs[-1]), expected, strict=True):
        assert ours.logprob == pytest.approx(float(row[ours.token_id]), abs=TOLERANCE)
        assert (row > ours.logprob + 1e-4).sum() < ours.rank <= (row > ours.logprob - 1e-4).sum()
        assert [value for _, value in ours.top_logprobs] == pytest.approx(row.topk(2).values.tolist(), abs=TOLERANCE)
        assert all(abs(row[token_id] - value) < TOLERANCE for token_id, value in ours.top_logprobs)
