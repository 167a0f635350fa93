import pytest

from engine.scheduling.load import LoadMeter
from engine.types import Limits, Occupancy

LIMITS = Limits(999, 1000, max_batch_prefill_tokens=4096, max_batch_size=10, num_pages=100, page_size=16)
EMPTY = Occupancy(running=0, waiting=0, prefill_tokens=0, vision_tokens=0, pages_used=0, pages_wanted=0)
DECODE, PREFILL, VISION = 0.02, 1e-4, 3e-4


class Replica:
    def __init__(self):
        self.now = 1000.0
        self.meter = LoadMeter(LIMITS, 42.0, lambda: self.now)
        self.meter.stepped(DECODE, 0.0, 0, 0)

    def step(self, prompt, vision=0, slowness=1):
        self.meter.stepped(DECODE + slowness * (prompt * PREFILL + vision * VISION), vision * VISION, prompt, vision)

    def steady(self, prompt, vision=0, offered=1):
        """Ten times a second, `offered` such requests arrive and one is computed."""
        for _ in range(800):
            self.now += 0.1
            for _ in range(offered):
                self.meter.arrived(prompt, vision)
            self.step(prompt, vision)
        return self

    def read(self, **occupancy):
        return self.meter.read(EMPTY._replace(**occupancy))


def test_backlog_prices_text_and_images_net_of_the_decode_step():
    replica = Replica()
    replica.step(20)  # nine tenths of this step are decoding
    replica.step(100, 50)
    assert replica.read(prefill_tokens=5000, vision_tokens=1000).backlog_seconds == pytest.approx(0.5 + 0.3)


def test_costs_follow_a_replica_that_slows_down():
    replica = Replica().steady(100)
    for _ in range(300):
        replica.step(100, slowness=2)
    assert replica.read(prefill_tokens=10_000).backlog_seconds == pytest.approx(2.0, rel=0.01)


@pytest.mark.parametrize("offered", [1, 5])
def test_work_is_what_arrives_even_beyond_what_is_computed(offered):
    load = Replica().steady(200, 100, offered).read()
    assert load.work == pytest.approx(0.5 * offered, rel=0.01)
    assert load.job_seconds == pytest.approx(0.05)


def test_requests_before_the_first_step_count_once_there_is_a_price():
    replica = Replica()
    replica.meter.arrived(9000, 0)
    replica.meter.arrived(1000, 0)
    assert replica.read().work == 0
    replica.step(100)
    assert replica.read().work > 0
    assert replica.read().job_seconds == pytest.approx(0.9 * 0.9 + 0.1 * 0.1)


def test_a_pause_ends_the_work_but_keeps_the_prices():
    replica = Replica().steady(200)
    before = replica.read()
    replica.now += 86400
    load = replica.read(prefill_tokens=1000)
    assert load == pytest.approx((0.1, 0, before.job_seconds, 0, 0, 86400, 42))
    replica.now -= 86400
    assert replica.read() == pytest.approx(before, abs=1e-9)  # reading changed nothing


@pytest.mark.parametrize(
    ("occupancy", "fill"),
    [
        ({"running": 5, "pages_used": 10}, 0.5),
        ({"running": 1, "pages_used": 70}, 0.7),
        ({"running": 10, "waiting": 2}, 1.2),
        ({"running": 1, "pages_used": 70, "waiting": 1, "pages_wanted": 60}, 1.3),
    ],
)
def test_fill_is_the_scarcer_of_the_batch_and_pages(occupancy, fill):
    assert Replica().read(**occupancy).fill == pytest.approx(fill)


def test_room_in_the_batch_held_only_because_prefill_delays_decoding_does_not_count():
    assert Replica().steady(750).read(running=8).fill == pytest.approx(0.8 / 4, rel=0.03)


@pytest.mark.parametrize("waiting", [50, 500])
def test_a_long_queue_counts_by_the_overload_and_not_by_its_length(waiting):
    assert Replica().steady(1, offered=3).read(running=10, waiting=waiting).fill == pytest.approx(3, rel=0.01)
