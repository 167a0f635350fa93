import numpy as np
import pytest

from deployments.cli.bench.load import BenchPrompt
from scripts.bench.targets import report, results
from scripts.bench.targets.chat import conversation
from scripts.bench.targets.mixed import traffic
from scripts.bench.targets.results import TargetRow, compared
from scripts.bench.targets.sides import Arrival, padded_batches


def batched(*tokens_and_arrivals):
    """A prompt takes 10 seconds and a later token 1. Returns the batches' shapes, and each first and last token."""
    shapes = []

    def generate(prompts, tokens):
        shapes.append((len(prompts), tokens))
        return [10 + step for step in range(tokens)]

    timings = padded_batches([Arrival(BenchPrompt("", "", None), *each) for each in tokens_and_arrivals], generate)
    return shapes, [(t.sent, t.first_token, t.ended) for t in timings]


def test_the_baseline_batches_what_has_arrived_and_streams_short_answers():
    shapes, times = batched((3, 0), (2, 1), (5, 12), (1, 13), (1, 100))
    assert shapes == [(1, 3), (2, 5), (1, 1), (1, 1)]
    assert times == [(0, 10, 12), (1, 22, 23), (12, 22, 26), (13, 36, 36), (100, 110, 110)]


def test_the_baseline_takes_eight_at_most():
    assert batched(*[(2, 0)] * 11)[0] == [(8, 2), (3, 2)]


def test_ratios_are_of_medians_and_point_the_same_way():
    assert compared("", 2, "s", [1, 2, 90], "other", [6, 6, 6]).value == 3
    assert compared("", 2, "tokens/s", [1, 2, 90], "other", [8, 8, 8]).margin == 0.125
    assert TargetRow("", 1.5, 1.2, "", ceiling=True).margin == pytest.approx(0.8)


def test_later_runs_add_to_the_file(tmp_path):
    path = tmp_path / "results.json"
    results.add(path, "a", TargetRow("speed", 1, 2, "old"))
    results.add(path, "a", TargetRow("memory", 1.3, 1.25, "", ceiling=True))
    results.add(path, "b", TargetRow("speed", 0.5, None, "", "%"))
    results.add(path, "a", TargetRow("speed", 3, 2, "new"))
    assert report.table(results.load(path)).splitlines()[2:] == [
        "| speed | `a` | 3.00 times | 2.00 times | yes | new |",
        "| speed | `b` | 50% |  |  |  |",
        "| memory | `a` | 1.30 times | under 1.25 times | no |  |",
    ]


def test_each_round_of_traffic_has_the_same_sizes_and_new_content():
    rng = np.random.default_rng(0)
    for one, other in zip(traffic(1, 0.5, rng), traffic(1, 0.5, rng), strict=True):
        assert (one.at, one.tokens, one.prompt.text.count(" ")) == (
            other.at,
            other.tokens,
            other.prompt.text.count(" "),
        )
        assert one.prompt.system != other.prompt.system


def test_each_turn_extends_the_last_by_a_new_screenshot():
    *_, fourth, fifth = conversation(np.random.default_rng(0))
    assert fifth[:-2] == fourth
    assert len({m["content"][0]["image_url"]["url"] for m in fifth if m["role"] == "user"}) == 5
