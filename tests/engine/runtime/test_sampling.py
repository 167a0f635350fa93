from collections import Counter

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.errors import RequestError
from engine.kernels.select import load_kernel
from engine.kernels.torch.sampling import sample
from engine.local import EngineConfig, Options
from engine.types import Sampling
from tests.support.agreement import TOLERANCE, gaps, greedy
from tests.support.chats import CHATS, mixed_chats
from tests.support.checkpoints import edit_json, rewritten
from tests.support.sampling import sample_once, sampling_rows

CHAT = CHATS["one image"]


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 0, 1), (1, 5, 1), (1.3, 0, 0.6), (0.8, 12, 0.7), (1, 0, 0)]
)
def test_samples_follow_the_distribution_of_transformers(temperature, top_k, top_p, vary):
    count, logits = 8000, 3 * torch.randn(1, 1300, generator=torch.manual_seed(0))
    warped = TemperatureLogitsWarper(float(temperature))(None, logits)
    warped = TopKLogitsWarper(top_k)(None, warped) if top_k else warped
    expected = count * TopPLogitsWarper(top_p)(None, warped).softmax(-1)[0]

    seeds, positions = (range(count), [0] * count) if vary == "seed" else ([7] * count, range(count))
    rows = sampling_rows(temperature, top_p, top_k, seeds, positions)
    sampled = sample(logits.expand(count, -1), rows).bincount(minlength=1300)
    assert sampled[expected == 0].sum() == 0
    common = expected >= 20
    assert ((sampled - expected).abs() < 4.5 * expected.sqrt())[common].all()
    assert abs(sampled[~common].sum() - expected[~common].sum()) <= 4.5 * expected[~common].sum().sqrt()


@pytest.mark.parametrize(("min_p", "top_p"), [(0.05, 1), (0.1, 0.7), (1, 1)])
def test_min_p_keeps_what_transformers_keeps_and_comes_before_top_p(min_p, top_p):
    logits = 3 * torch.randn(1, 300, generator=torch.manual_seed(0))
    warped = TopPLogitsWarper(top_p)(None, MinPLogitsWarper(min_p)(None, logits / 2))
    sampled = sample(logits.expand(3000, -1), sampling_rows(2, top_p, 0, range(3000), 0, min_p))
    assert sampled.unique().tolist() == warped[0].isfinite().nonzero().flatten().tolist()


def test_a_checkpoints_min_p_holds_unless_a_temperature_is_given(tiny, tmp_path):
    folder = rewritten(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", min_p=0.2)
    spec = EngineConfig(str(folder)).read_spec()
    asked = (Options(), Options(min_p=0), Options(temperature=1))
    assert [options.resolve(spec, room=9).min_p for options in asked] == [0.2, 0, 0]


# What commit e998932 answered. Users keep seeds, so these may never change.
@pytest.mark.parametrize(
    ("rules", "token_ids"),
    [
        ({"seed": 0}, [144, 778, 137, 137, 137, 933, 17, 17, 236, 203, 121, 121]),
        ({"seed": -7, "top_p": 0.9}, [198, 216, 79, 79, 79, 79, 50, 15, 47, 47, 47, 47]),
        ({"seed": 2**63 + 5, "top_k": 20, "top_p": 0.8}, [36, 167, 167, 0, 0, 0, 0, 0, 0, 88, 88, 153]),
        (
            {
                "seed": 3,
                "repetition_penalty": 1.3,
                "presence_penalty": 0.5,
                "frequency_penalty": 0.7,
                "logit_bias": {40: 4},
            },
            [197, 997, 17, 134, 40, 40, 50, 203, 220, 220, 0, 171],
        ),
    ],
)
def test_a_seed_gives_the_answer_that_it_gave(engine, rules, token_ids):
    assert engine.chat(CHAT, Options(max_tokens=12, temperature=1.1, ignore_eos=True, **rules)).token_ids == token_ids


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from Triton's interpreter
@pytest.mark.parametrize("back_end", ["torch", "triton"])
def test_and_so_does_each_kernel_over_qwens_vocabulary(back_end):
    if back_end == "triton" and torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    logits = (torch.arange(152064.0) * 0.7).sin().mul(4).repeat(4, 1)
    rows = sampling_rows(0.9, [1, 0.9, 1, 0.7], [0, 0, 50000, 90000], [1, -2, 3, 2**62], [0, 1, 77, 30000])
    assert load_kernel("sample", back_end)(logits, rows).tolist() == [114123, 11357, 102751, 80570]


def test_a_seed_gives_the_same_text_in_any_batch_on_any_shards(engine, make_engine):
    options = Options(max_tokens=40, temperature=1.2, top_p=0.95, seed=5, presence_penalty=0.5, ignore_eos=True)
    alone = engine.chat(CHAT, options).token_ids
    crowded = make_engine(num_shard=3, max_batch_total_tokens=240, max_batch_prefill_tokens=33)
    others = [crowded.request(CHATS["text"], Options(max_tokens=50, temperature=1, top_k=3, ignore_eos=True))]
    assert crowded.generate([*others, crowded.request(CHAT, options)])[-1].token_ids == alone
    assert crowded.scheduler.preemptions > 0


def test_an_explicit_temperature_drops_the_checkpoints_defaults(engine):
    def answers(**options):
        return {tuple(engine.chat(CHAT, Options(max_tokens=12, **options)).token_ids) for _ in range(3)}

    assert answers() == answers(temperature=0) == answers(temperature=1, top_k=1) == answers(temperature=1e-30)
    assert len(answers()) == 1
    assert len(answers(temperature=1.5, ignore_eos=True)) == 3


def test_defaults_apply_field_by_field_while_temperature_is_unset(spec):
    assert Options(top_k=7).resolve(spec, 1).top_p == 0.001
    assert Options(top_k=7).resolve(spec, 1).top_k == 7
    assert Options(temperature=0.5).resolve(spec, 1).top_p == 1


@pytest.mark.parametrize("penalty", [0.7, 1.5])
def test_repetition_penalty_matches_transformers(engine, reference, penalty):
    chats = [CHAT, *mixed_chats(3)]
    requests = [engine.request(chat, greedy(24, repetition_penalty=penalty)) for chat in chats]
    for chat, completion in zip(chats, engine.generate(requests), strict=True):
        [expected] = reference.generate(chat, max_tokens=24, repetition_penalty=penalty, eos_token_id=None)
        assert completion.token_ids == expected
    assert (
        engine.chat(CHAT, greedy(24)).token_ids != engine.chat(CHAT, greedy(24, repetition_penalty=penalty)).token_ids
    )


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-1, 0.4)])
def test_bias_and_penalties_follow_openai_and_logprobs_stay_raw(engine, reference, presence, frequency):
    bias = {40: 7.0, 41: 6.0, 9: -100.0}
    completion = engine.chat(CHAT, greedy(40, presence_penalty=presence, frequency_penalty=frequency, logit_bias=bias))
    raw, counts = reference.logprobs(CHAT, completion.token_ids), Counter()
    assert max(gaps(completion, raw)) < TOLERANCE
    for token_id, row in zip(completion.token_ids, raw.tolist(), strict=True):
        scores = [x + bias.get(t, 0) - counts[t] * frequency - (counts[t] > 0) * presence for t, x in enumerate(row)]
        assert token_id == np.argmax(scores)
        counts[token_id] += 1


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_fail_their_request_alone(tiny, spec, temperature, bad):
    logits = torch.zeros(2, 600)
    logits[0, 17], logits[1, 33] = bad, 50
    rules = Sampling(1, temperature, top_p=0.9, top_logprobs=2)
    result = sample_once(tiny, spec, dict.fromkeys("ab", rules), logits)
    assert result.token_ids == {"a": [None], "b": [33]}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"max_tokens": 0},
        {"repetition_penalty": 0},
        {"logit_bias": {1100: 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: 101}},
        {"top_logprobs": 3},
    ],
    ids=str,
)
def test_options_out_of_range_are_named(engine, options):
    with pytest.raises(RequestError) as refusal:
        engine.request(CHAT, Options(**options))
    assert [refusal.value.param] == list(options)
