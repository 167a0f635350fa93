from deployments.telemetry.metrics import Report, Sums
from deployments.telemetry.replica import ReplicaObserver
from engine.scheduling.scheduler import Scheduler
from engine.types import Limits
from tests.support.pretend_shards import NoText, PretendShards, make_request


def test_what_the_caches_and_drafts_save_is_counted_and_is_not_load():
    limits = Limits(99, 100, 64, 4, 25, 4, prefix_caching=True, max_cached_image_tokens=64, speculate=2)
    scheduler, shards = Scheduler(limits), PretendShards(limits)
    observer, work = ReplicaObserver(scheduler, 1.0), []
    for name in "ab":
        request = shards.requests[name] = make_request(name, [(6, 6), [0, 1, 2, 7]], max_tokens=5)
        observer.arrived(request, scheduler.add(request, NoText()), [])
        while scheduler.has_work:
            scheduler.finish_step(shards.step(plan := scheduler.plan()))
            observer.stepped(plan, 0.01 * len(plan.token_ids), 0.0)
        work.append(observer.load().work)
    assert work[1] < 1.2 * work[0]  # 44 tokens against 40, and not 80

    sums = Sums()
    sums.add(Report("replica", observer.tally.take(), {}, 1.0))
    samples = dict(line.split(" ") for line in sums.render().decode().splitlines() if line.startswith("qwen2vl"))
    expected = {
        "prompt_tokens_total": 80,
        "prompt_tokens_cached_total": 36,
        'image_cache_total{result="hit"}': 1,
        'image_cache_total{result="miss"}': 1,
        "generated_tokens_total": 10,
        "drafted_tokens_total": 4,  # after 0, 1 each guesses 2, 7, and draws 2, 0
        "accepted_tokens_total": 2,
        "draft_acceptance_ratio": 0.5,
    }
    assert {name: float(samples[f"qwen2vl_{name}"]) for name in expected} == expected
