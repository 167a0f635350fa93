"""The Triton kernels of Gated DeltaNet against the plain one, in Triton's interpreter."""

from itertools import accumulate

import pytest
import torch

pytest.importorskip("triton")

from engine.kernels.contract import DeltaWeights, StateLayout
from engine.kernels.select import DELTA_ROLES, find_problem
from engine.kernels.self_check import DeltaShapes, Inputs, Shapes, delta_trial, require_close
from engine.kernels.torch.gated_delta import gated_delta
from engine.kernels.triton import delta_prefill, launch
from engine.types import CONTINUED, DISCARDED, FRESH
from tests.support.interpreter import quicken_interpreter
from tests.support.published import META, LiveBytes

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, scripts/gpu-check runs them for real"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy warns about masked lanes
]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quicken_interpreter(monkeypatch)


def shapes(*delta):
    return Shapes(*[0] * 8, delta=DeltaShapes(*delta))


@pytest.mark.parametrize(
    ("delta", "dtype"),
    [((1, 3, 128, 128), torch.float16), ((2, 4, 8, 12), torch.float32), ((1, 1, 24, 40, 3), torch.float32)],
    ids=["a key head of the 27B", "small heads", "odd sizes"],
)
@pytest.mark.parametrize("role", DELTA_ROLES)
def test_each_kernel_equals_plain_torch(role, delta, dtype):
    assert find_problem(role, "triton", shapes(*delta), CPU, dtype) is None


def assert_equals_plain(chunks, delta, dtype, tolerance, wrap):
    ours, plain = (
        delta_trial(chunks)(wrap(kernel), shapes(*delta), Inputs(dtype, CPU, computed_in))
        for kernel, computed_in in ((delta_prefill.delta_prefill, dtype), (gated_delta, torch.float32))
    )
    for got, wanted in zip(ours, plain, strict=True):
        require_close(got, wanted, tolerance)


def test_every_kind_of_run_in_one_step_through_two_layers(monkeypatch):
    """The long runs outnumber the programs, the inputs are slices of one matrix, and some NaN must stay in its run."""
    monkeypatch.setattr(delta_prefill, "_USUAL_PREFILLS", 1)
    chunks = [
        *((2, 9, 9), (1, 0, 0), (1, CONTINUED, 1)),  # NaN, and then a token in place with a draft
        *((1, 2, 2), (1, CONTINUED, 3), (16, CONTINUED, DISCARDED), (1, CONTINUED, 4)),
        *((1, FRESH, 5), (3, 6, 7), (2, 6, 8), (2, FRESH, DISCARDED), (0, FRESH, DISCARDED)),
    ]

    def twice(kernel):
        def set_up(layout):
            def run(qkvz, ba, weights, conv_states, states):
                layer, joined = kernel(layout), torch.cat([qkvz, ba], dim=1)
                joined[:2] = torch.nan
                outs = [layer(*joined.split([qkvz.shape[1], 4], 1), weights, conv_states, states)[2:] for _ in "12"]
                conv_states[9] = states[9] = 0
                return torch.cat(outs)

            return run

        return set_up

    assert_equals_plain(chunks, (1, 2, 16, 16), torch.float32, 1e-4, twice)


@pytest.mark.parametrize("capability", [90, 100], ids=["blocks of 64", "blocks of 32"])
def test_nearly_equal_keys_in_float16(monkeypatch, capability):
    """A blank screenshot gives them. With strong writes and no decay, the triangular system is at its worst."""
    monkeypatch.setattr(delta_prefill, "card", lambda device: launch.Card(capability, 2))

    def blank(kernel):
        def set_up(layout):
            def run(qkvz, ba, weights, *pools):
                alike = (qkvz[:1].half() + qkvz.half() / 16).to(qkvz.dtype)
                alike[:, :128] = alike[:, 128:256]  # the queries read what the keys wrote
                weights = weights._replace(conv=weights.conv[:, :128].repeat(1, 3))
                return kernel(layout)(alike, torch.tensor([4, -12]).to(ba).repeat(len(ba), 1), weights, *pools)

            return run

        return set_up

    assert_equals_plain([(150, FRESH, 0)], (1, 1, 128, 128), torch.float16, 5e-3, blank)


@pytest.mark.parametrize("lengths", [[2048], [1848, *[1] * 200], [8] * 256], ids=["one", "decodes", "short"])
def test_scratch_memory_follows_the_tokens_and_not_the_chunks(monkeypatch, lengths):
    monkeypatch.setattr(type(delta_prefill._delta_scan_kernel), "run", lambda *args, **settings: None)
    heads, channels = 48, 10240  # the 27B's
    with META:
        layout = StateLayout(*(torch.tensor(x).int() for x in ([0, *accumulate(lengths)], lengths, lengths)))
        weights = DeltaWeights(torch.empty(4, channels), torch.empty(heads), torch.empty(heads), torch.empty(128), 1e-6)
        inputs = [torch.empty(2048, width, dtype=torch.bfloat16) for width in (channels + heads * 128, 2 * heads)]
        pools = torch.empty(9, 3, channels), torch.empty(9, heads, 128, 128)
    with LiveBytes() as live:
        out = delta_prefill.delta_prefill(layout)(*inputs, weights, *pools)
    assert live.peak - out.nbytes == pytest.approx(2048 * (2 * channels + 260 * heads), rel=1e-3)
