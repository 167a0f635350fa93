"""The real capture code, on an imitation of CUDA graphs."""

from dataclasses import replace

import pytest
import torch

from deployments.cli.verify.reference import Reference
from engine.model.text import TextDecoder
from engine.runtime import graphs
from scripts.models.standin_families import write_family
from tests.support.adapters import merged, write_adapter
from tests.support.agreement import assert_batch_agrees, greedy
from tests.support.chats import CHATS, mixed_chats, user
from tests.support.checkpoints import load
from tests.support.flash_stand_ins import flash_stand_ins
from tests.support.interpreter import use_triton
from tests.support.tape import Tape, imitate_capture


@pytest.fixture
def start(make_engine, monkeypatch):
    imitate_capture(monkeypatch)
    defaults = {"attention_backend": "torch-flash", "cuda_graphs": (1, 2, 4, 8), "max_total_tokens": 1024}
    with flash_stand_ins(float32=True):
        yield lambda name="tiny", **config: make_engine(name, **defaults | config)


def graph_sizes(engine):
    return [runner.graphs.sizes for runner in engine.ranks.runners]


@pytest.mark.parametrize("back_end", ["torch-flash", "flash-attn"])
def test_replays_equal_eager_steps_over_changing_batches(start, back_end):
    chats = [user("x" * 190), *mixed_chats(9)]  # the first one crosses into a new page as it decodes

    def answers(engine):
        return engine.generate([engine.request(chat, greedy(24 - 2 * i)) for i, chat in enumerate(chats)])

    captured = start(attention_backend=back_end, max_batch_size=7)
    assert graph_sizes(captured) == [[1, 2, 4, 7]]
    before = Tape.replays
    replayed = answers(captured)
    assert Tape.replays - before >= 20
    for ours, eager in zip(replayed, answers(start(attention_backend=back_end, cuda_graphs=(0,))), strict=True):
        assert ours.token_ids == eager.token_ids
        assert [o.logprob for o in ours.outputs] == pytest.approx([o.logprob for o in eager.outputs], abs=1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_captures_experts_recurrent_layers_and_short_prompts(monkeypatch, tiny, tmp_path):
    """The model has few heads, since the interpreter runs their programs one by one."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    write_family("qwen3_5_moe", tmp_path, tiny, **heads, linear_value_head_dim=16, num_experts=3)
    imitate_capture(monkeypatch)
    use_triton(monkeypatch)
    monkeypatch.setattr(graphs, "_PREFILL_TOKENS", (24,))
    monkeypatch.setattr(graphs, "_MOST_PREFILLS", 2)
    engine = load(tmp_path, cuda_graphs=(2,), max_batch_prefill_tokens=20, max_total_tokens=30)
    [runner] = engine.ranks.runners
    assert runner.graphs.sizes == [2]
    assert [padding.tokens for padding in runner.graphs._graphs if padding.prefills] == [24]
    monkeypatch.setattr(runner.builder, "build", None)  # every step must be a replay, the mixed one too
    chats = [[{"role": "system", "content": text}] for text in ("", "Hi")]
    assert_batch_agrees(engine, chats, Reference(tmp_path), greedy(3))


def test_a_step_without_adapters_replays_a_graph_without_them(start, tiny, tmp_path, reference):
    write_adapter(tiny, tmp_path, target_modules="all-linear")
    engine = start(cuda_graphs=(2,), lora_adapters=(f"a={tmp_path}",))
    operators = []
    for name, expected in ((None, reference), ("a", merged(tiny, tmp_path))):
        assert_batch_agrees(engine, [CHATS["text"]], expected, greedy(3, adapter_id=name))
        operators.append(len(Tape.last_replayed.entries))
    assert operators[0] < operators[1]


def host_sync(batch, seen):
    return replace(batch, layout=replace(batch.layout, max_kv_length=int(batch.layout.kv_lengths.max())))


def host_list(batch, seen):
    return replace(batch, token_ids=torch.tensor(batch.token_ids.tolist()))


def baked_in_scalar(batch, seen):
    """Passes a length as a Python number. That is right in every eager step, but a graph freezes it."""
    lengths = batch.layout.kv_lengths
    if lengths.data_ptr() not in seen:  # in the warm-up, not the capture
        seen[lengths.data_ptr()] = batch, int(lengths[0])
    if batch.layout.max_query_length > 1:
        return batch
    lengths, first = lengths.clone(), seen[lengths.data_ptr()][1]
    lengths[:1].fill_(first)
    return replace(batch, layout=replace(batch.layout, kv_lengths=lengths))


def plant(monkeypatch, fault):
    call, seen = TextDecoder.__call__, {}
    monkeypatch.setattr(TextDecoder, "__call__", lambda self, batch, *rest: call(self, fault(batch, seen), *rest))


@pytest.mark.parametrize(
    ("fault", "cause"), [(host_sync, "not permitted"), (host_list, "not permitted"), (baked_in_scalar, "Mismatch")]
)
def test_a_planted_fault_is_caught_and_decoding_goes_on_without_graphs(
    start, monkeypatch, caplog, reference, fault, cause
):
    plant(monkeypatch, fault)
    engine = start()
    assert graph_sizes(engine) == [[]]
    assert "FALLBACK: the decode graph for 8 sequences failed" in caplog.text
    assert cause in caplog.text
    assert_batch_agrees(engine, [CHATS["one image"]], reference)


def test_a_graph_that_writes_to_the_wrong_slots_is_caught(start, monkeypatch, caplog):
    def baked_in_slots(batch, seen):
        seen.setdefault(batch.slots.data_ptr(), (batch, batch.slots.clone()))
        return replace(batch, slots=seen[batch.slots.data_ptr()][1])

    plant(monkeypatch, baked_in_slots)
    assert start().ranks.in_use[1:] == ([], True)
    assert "Mismatch" in caplog.text


def test_a_rebound_buffer_is_caught(start, monkeypatch, caplog):
    """After a buffer is replaced, a graph still reads the old tensor, while eager code reads the new one."""
    monkeypatch.setattr(graphs, "upload_into", lambda buffer, values: buffer.set_(torch.tensor(values)))
    assert graph_sizes(start()) == [[]]
    assert "Mismatch" in caplog.text


def test_a_failure_on_one_rank_makes_all_ranks_fall_back(make_engine, monkeypatch, caplog, reference):
    add, failed = graphs.Graphs._add, {}

    def fail_once(self, size, *args):
        if size.tokens == 2 and failed.setdefault("rank", self) is self:
            raise RuntimeError("planted")
        add(self, size, *args)

    monkeypatch.setattr(graphs.Graphs, "_add", fail_once)
    engine = make_engine(num_shard=3, cuda_graphs=(1, 2, 4))
    assert graph_sizes(engine) == [[]] * 3
    assert (caplog.text.count("planted"), caplog.text.count("it failed on another shard")) == (1, 2)
    assert_batch_agrees(engine, [CHATS["text"]], reference)


@pytest.mark.parametrize("config", [{"attention_backend": "torch"}, {"num_shard": 2}], ids=["plain", "gloo"])
def test_what_cannot_be_captured_is_not_tried(start, caplog, config):
    assert not any(graph_sizes(start(**config)))
    assert "Decoding without graphs" in caplog.text
    assert "FALLBACK" not in caplog.text
