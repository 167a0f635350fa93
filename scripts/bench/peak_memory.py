"""Compare the predicted peak of a step with what torch's CPU allocator really hands out for it."""

import argparse
from itertools import accumulate

import torch

from engine.config import EngineConfig
from engine.parallel.group import Group
from engine.planning.sizes import LargestStep, step_peaks
from engine.runtime.runner import Runner
from engine.runtime.start import dummy_run, start

STEPS = {  # each is dominated by one part
    "vision": LargestStep(image_tokens=1024, prefill_tokens=8, sequences=1),
    "prefill": LargestStep(image_tokens=4, prefill_tokens=4096, sequences=1),
    "sampling": LargestStep(image_tokens=4, prefill_tokens=8, sequences=128),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    runner = Runner(EngineConfig(parser.parse_args().model, dtype="bfloat16"), Group(), torch.device("cpu"))
    start(runner)
    print("| Step | Predicted, MiB | Measured, MiB | Ratio |\n| --- | --- | --- | --- |")
    for name, step in STEPS.items():
        with torch.profiler.profile(profile_memory=True) as profile:
            dummy_run(runner, step)
        assert profile.profiler
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        measured = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        predicted = max(step_peaks(runner.spec, runner.slice, 0, step, runner.dtype.itemsize, gpu=False))
        print(f"| {name} | {predicted / 2**20:.0f} | {measured / 2**20:.0f} | {predicted / measured:.2f} |", flush=True)


if __name__ == "__main__":
    main()
