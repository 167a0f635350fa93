"""The five faults that stopped people from serving Qwen2-VL elsewhere, as far as a CPU can show them."""

import numpy as np
import pytest

from deployments.cli.server_process import qwen2vl_serve
from deployments.cli.verify.reference import Reference
from engine.config import EngineConfig
from engine.runtime.synthetic import synthetic_plan
from tests.support.agreement import assert_agrees, assert_batch_agrees, greedy, with_graphs
from tests.support.chats import CHATS, A, B, image_part, mixed_chats, user
from tests.support.http import assert_served_answer_agrees, client_of
from tests.support.quantized import write_bitsandbytes


def test_1_graph_warm_up_works_on_the_7b_layout_for_every_batch_size(make_engine, references, monkeypatch):
    sizes = EngineConfig("", device="cuda", max_batch_size=20).graph_sizes()
    assert (sizes[0], sizes[-1]) == (1, 20)
    engine = make_engine("tiny7", cuda_graphs=tuple(sizes), max_batch_size=20)
    graphs, replayed = engine.ranks.runners[0].graphs, []
    load = graphs.load
    monkeypatch.setattr(graphs, "load", lambda padding, plan: replayed.append(len(plan.chunks)) or load(padding, plan))

    chats, eager = mixed_chats(20), with_graphs(make_engine("tiny7", cuda_graphs=(0,)), (0,))
    static_answers, eager_answers = (
        e.generate([e.request(chat, greedy(2 + i)) for i, chat in enumerate(chats)]) for e in (engine, eager)
    )
    assert set(replayed) == set(range(1, 21))
    for chat, static, plain in zip(chats, static_answers, eager_answers, strict=True):
        assert static.token_ids == plain.token_ids
        assert_agrees(static, chat, references("tiny7"))


def test_2_a_prompt_past_32768_tokens_is_served_with_a_warning(server, reference):
    assert "--max-total-tokens 40960 is past the trained length of 32768" in server.log
    chat = user("".join(np.random.default_rng(0).choice(list("abcdefgh ijk!?"), 33_950)), A)
    assert reference.inputs(chat)["input_ids"].shape[1] > 34_000
    assert_served_answer_agrees(server, chat, reference, max_tokens=3)


def test_3_one_url_twice_with_nulls_prints_the_answer_and_no_none(server, pictures, reference):
    address, asked = pictures
    asked.clear()
    image = image_part(f"http://{address}/a.png")
    stream = client_of(server).chat.completions.create(
        model="tgi",
        messages=[{"role": "user", "content": [image, image, {"type": "text", "text": "Describe."}]}],
        stream=True,
        max_tokens=20,
        **dict.fromkeys(["top_p", "temperature", "seed", "stop", "frequency_penalty", "presence_penalty"]),
    )
    printed = "".join(str(chunk.choices[0].delta.content) for chunk in stream)
    [expected] = reference.generate(user(A, A, "Describe."), max_tokens=20)
    assert printed == reference.tokenizer.decode(expected, skip_special_tokens=True)
    assert asked == ["/a.png"]


def test_4_two_kv_heads_on_four_shards(tiny, tmp_path):
    flags = "--num-shard 4 --trust-remote-code --quantize bitsandbytes-nf4 --cuda-graphs 0 --dtype float32".split()
    with qwen2vl_serve("--model-id", tiny, *flags) as server:
        reference = Reference(write_bitsandbytes(tiny, tmp_path, bnb_4bit_quant_type="nf4")[1])
        server.wait_until_healthy()
        assert len(server.shards()) == 4
        assert_served_answer_agrees(server, CHATS["several images"], reference)


@pytest.mark.parametrize("num_shard", [5, 6, 7, 9, 10, 11, 12])
def test_4_any_shard_count_up_to_the_query_heads(make_engine, reference, num_shard):
    assert_batch_agrees(make_engine(num_shard=num_shard), [CHATS["one image"]], reference, greedy(2))


def test_5_exclamation_marks_beside_images(make_engine, references):
    engine = make_engine("tiny7", max_batch_prefill_tokens=50)
    assert engine.tokenizer.encode("!") == [0]
    assert_batch_agrees(engine, [user("!" * 30, A, "!" * 24, B, "!"), user("!" * 40)], references("tiny7"))


def test_5_indices_are_checked_on_the_host(engine):
    builder = engine.ranks.runners[0].builder
    plan = synthetic_plan([3], engine.limits)
    plan.token_ids[1] = engine.spec.text.vocab_size
    with pytest.raises(IndexError, match="token id"):
        builder.build(plan, {})
    plan = synthetic_plan([3], engine.limits)
    plan.new_pages[0].pages[0] = engine.limits.num_pages + 1
    with pytest.raises(IndexError, match="page"):
        builder.update([], plan.new_pages)
