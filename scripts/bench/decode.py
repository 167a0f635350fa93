"""One request's decoding speed with each `--quantize`, taking turns in one process. Medians of three rounds."""

import argparse
import time
from statistics import median

from engine.local import Engine, EngineConfig, Options
from engine.runtime.ranks import ThreadRanks

TOKENS = 16


def seconds_a_token(engine: Engine) -> float:
    engine.add(engine.request([{"role": "user", "content": "Hi"}], Options(max_tokens=1 + TOKENS, ignore_eos=True)))
    engine.step()
    started = time.perf_counter()
    while engine.scheduler.running:
        engine.step()
    return (time.perf_counter() - started) / TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", nargs="+", default=["int8", "fp8", "bitsandbytes-nf4"])
    args = parser.parse_args()
    engines = {name: Engine(EngineConfig(args.model, quantize=name)) for name in (None, *args.quantize)}
    rounds = [{name: seconds_a_token(engine) for name, engine in engines.items()} for _ in range(3)]
    times = {name: median(each[name] for each in rounds) for name in engines}
    print("| `--quantize` | Weights, GiB | ms a token | Speed |\n| --- | --- | --- | --- |")
    for name, engine in engines.items():
        assert isinstance(engine.ranks, ThreadRanks)
        gib = engine.ranks.runners[0].budget.weights / 2**30
        print(f"| {name or 'none'} | {gib:.2f} | {1e3 * times[name]:.0f} | {times[None] / times[name]:.2f} |")


if __name__ == "__main__":
    main()
