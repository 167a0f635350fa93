"""A request that another copy of the model began goes on as if nothing had happened."""

from dataclasses import replace

import pytest

from engine.local import Options
from tests.support.chats import CHATS

SAMPLED = {"temperature": 1.5, "seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "ignore_eos": True}


def assert_resumes_from_every_token(first, second, request):
    [whole] = first.generate([request])
    outputs = [output._replace(cached_tokens=0) for output in whole.outputs]
    cuts = range(len(whole.outputs))
    resumed = [replace(request, id=str(n), output_ids=tuple(whole.token_ids[:n]), alone=n % 3 == 0) for n in cuts]
    for n, rest in zip(cuts, second.generate(resumed), strict=True):
        assert [o._replace(cached_tokens=0) for o in rest.outputs] == outputs[n:]
    return whole


@pytest.mark.parametrize("kind", ["text", "multi-turn"])
def test_a_sampled_answer_on_another_shard_count(engine, make_engine, kind):
    request = engine.request(CHATS[kind], Options(max_tokens=40, **SAMPLED))
    whole = assert_resumes_from_every_token(engine, make_engine(num_shard=2, max_batch_prefill_tokens=300), request)
    assert any(not output.text for output in whole.outputs)  # some cut fell inside a character


def test_a_cut_inside_a_stop_string(engine):
    letters = {"max_tokens": 30, "logit_bias": dict.fromkeys(range(64, 74), 100), **SAMPLED}
    stop = engine.chat(CHATS["text"], Options(**letters)).text[12:17]
    whole = assert_resumes_from_every_token(
        engine, engine, engine.request(CHATS["text"], Options(stop=stop, **letters))
    )
    assert (whole.finish_reason, len(whole.text), len(whole.outputs)) == ("stop", 12, 17)
