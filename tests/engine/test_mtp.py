"""Speculation with recurrent layers, and the checkpoint's MTP head against a plain reference."""

import json

import pytest
import torch

from engine.config import EngineConfig
from engine.errors import SetupError
from engine.local import Options
from tests.support.agreement import TOLERANCE, assert_nothing_is_held, assert_same, greedy, with_graphs
from tests.support.chats import A, B, user
from tests.support.checkpoints import load, rewritten, tensors_of

CHAT = user(A, "abbabaaabbbab")
LOGPROBS = {"logprobs": True, "top_logprobs": 2, "ignore_eos": True, "max_tokens": 30}
LIMITED = {"temperature": 8, "seed": 3, "min_p": 0.5, "min_tokens": 9, "allowed_token_ids": list(range(200))}
LIMITED |= {"bad_words": list("aeiou"), "stop_token_ids": list(range(40)), "ignore_eos": False}
RULES = {
    # Random weights repeat themselves only if they have few tokens to choose from.
    "ngram": [{"temperature": t, "seed": 1, "logit_bias": dict.fromkeys([64, 65], 100)} for t in (0, 3)],
    # A random head is right only where the noise, which it shares with the model, outweighs the logits.
    "mtp": [
        {"temperature": 0},
        {"temperature": 8, "seed": 1},
        {"temperature": 9, "seed": 2, "frequency_penalty": 1},
        LIMITED,
    ],
}


@pytest.fixture(scope="module")
def plain(make_engine):
    return with_graphs(make_engine("qwen3_5", cuda_graphs=(0,), prefix_caching=False), (0,))


@pytest.mark.parametrize(("num_shard", "graphs"), [(1, (0,)), (1, (1, 2, 4)), (4, (16,))])
@pytest.mark.parametrize("method", RULES)
def test_drafts_change_no_answer(make_engine, plain, method, num_shard, graphs):
    engine = make_engine("qwen3_5", speculate=3, speculative_method=method, num_shard=num_shard, cuda_graphs=graphs)
    requests = [plain.request(CHAT, Options(**LOGPROBS | rules)) for rules in RULES[method]]
    for batch in (requests, requests[1:2]):
        for ours, expected in zip(with_graphs(engine, graphs).generate(batch), plain.generate(batch), strict=True):
            assert_same(ours, expected)
    counts = engine.scheduler.counts
    assert 10 < counts.accepted_tokens < counts.drafted_tokens - 10
    assert not engine.ranks.in_use.fell_back
    assert_nothing_is_held(engine)


@torch.inference_mode()
def reference_logits(reference, head, chat, answer, draft):
    """The head's logits for each token of `draft`, which follows `answer`. Every pass reads the whole sequence anew.

    The head norms the embedding of token t + 1 and the final hidden state at t, joins them in that order, and applies
    `fc`, one attention layer and a norm. For further tokens it reads its own output. The layer is transformers'.
    """
    decoder, seen = reference.model.model.language_model, {}
    with decoder.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True):
        reference.model(**reference.inputs(chat))
    later = decoder.embed_tokens(torch.tensor([answer + draft]))
    embeddings, length = torch.cat([seen["inputs_embeds"], later], dim=1), seen["inputs_embeds"].shape[1] + len(answer)
    positions = seen["position_ids"][-3:]
    positions = torch.cat([positions, positions.max() + 1 + torch.arange(later.shape[1]).expand(3, 1, -1)], dim=2)
    hidden = decoder(inputs_embeds=embeddings[:, : length - 1], position_ids=positions[..., : length - 1])[0]

    layer = type(decoder.layers[0])(decoder.config, decoder.config.layer_types.index("full_attention"))
    weights = {name.removeprefix("layers.0."): tensor for name, tensor in head.items() if name.startswith("layers.")}
    if experts := getattr(layer.mlp, "experts", None):
        stacked = {
            part: torch.stack(
                [weights.pop(f"mlp.experts.{i}.{part}_proj.weight") for i in range(len(experts.down_proj))]
            )
            for part in ("gate", "up", "down")
        }
        weights["mlp.experts.gate_up_proj"] = torch.cat([stacked["gate"], stacked["up"]], dim=1)
        weights["mlp.experts.down_proj"] = stacked["down"]
    layer.load_state_dict(weights)

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (1 + head[f"{name}.weight"])

    for end in range(length, length + len(draft)):
        joined = [norm(embeddings[:, 1:end], "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")]
        x, causal = torch.cat(joined, dim=2) @ head["fc.weight"].T, torch.full((end - 1, end - 1), -torch.inf).triu(1)
        rotation = decoder.rotary_emb(x, positions[..., : end - 1])
        last = norm(layer(x, position_embeddings=rotation, attention_mask=causal[None, None]), "norm")[:, -1:]
        hidden = torch.cat([hidden, last], dim=1)
        yield reference.model.lm_head(last)[0, 0]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_5", {}),
        ("qwen3_5", {"num_shard": 4, "max_batch_prefill_tokens": 29}),
        ("qwen3_5_moe", {"num_shard": 2}),
    ],
)
def test_the_heads_logits_are_those_of_a_plain_reference(make_engine, standin, references, family, config):
    engine, chat = make_engine(family, speculate=3, **config), user("Compare", A, "with", B)
    head = {k.removeprefix("mtp."): v.float() for k, v in tensors_of(standin(family)).items() if k.startswith("mtp.")}
    sampler, guesses = engine.ranks.runners[0].sampler, []

    def guess(kernel, logits, chunks, guess=sampler.guess):
        guesses.append((int(chunks[0, 1]), logits[0].clone(), int((tokens := guess(kernel, logits, chunks))[0])))
        return tokens

    sampler.guess = guess
    completion = engine.chat(chat, Options(temperature=4, seed=1, max_tokens=14, ignore_eos=True))
    assert 0 < engine.scheduler.counts.accepted_tokens < engine.scheduler.counts.drafted_tokens
    assert len(guesses) >= 9
    for first in range(0, len(guesses), 3):
        (newest, *_), logits, draft = zip(*guesses[first : first + 3], strict=True)
        if len(answer := completion.token_ids[: newest + 1 - completion.prompt_tokens]) < 14:
            expected = list(reference_logits(references(family), head, chat, answer, list(draft)))
            torch.testing.assert_close(list(logits), expected, atol=TOLERANCE, rtol=0)


def test_the_head_keeps_up_while_the_batch_is_too_large_to_draft(make_engine):
    """The long answer drafts only once the short ones have ended, and then guesses what it would have alone."""

    def last_guesses(others):
        engine, logits = make_engine("qwen3_5", speculate=1, prefix_caching=False), []
        sampler = engine.ranks.runners[0].sampler
        sampler.guess = lambda kernel, rows, chunks, guess=sampler.guess: (
            logits.append(rows[0].clone()) or guess(kernel, rows, chunks)
        )
        engine.generate([engine.request(CHAT, greedy(12)), *(engine.request(user("a"), greedy(6)) for _ in others)])
        return logits

    alone, crowded = last_guesses([]), last_guesses(range(17))
    assert 2 < len(crowded) < len(alone)
    torch.testing.assert_close(crowded[-2:], alone[-2:], atol=TOLERANCE, rtol=0)


def test_a_checkpoint_that_lost_its_head_drafts_from_n_grams_unless_told_otherwise(standin, tmp_path):
    tensors = {name: tensor for name, tensor in tensors_of(standin("qwen3_5")).items() if not name.startswith("mtp.")}
    folder = rewritten(standin("qwen3_5"), tmp_path / "model", tensors)
    assert not load(folder, speculate=2).limits.mtp_head
    with pytest.raises(SetupError, match="hold no MTP head"):
        load(folder, speculate=2, speculative_method="mtp")
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"mtp_num_hidden_layers": 1}
    for name, weights, found in (("without the head", None, False), ("without any weights", {}, True)):
        config = EngineConfig(str(rewritten(folder, tmp_path / name, weights, text_config=text)), speculate=2)
        assert config.read_spec().text.mtp_head == found
    with pytest.raises(SetupError, match="needs --speculate"):
        EngineConfig(str(folder), speculative_method="mtp")
