"""Decoding with and without speculation, in one process. It needs trained weights, such as the `smollm` stand-in.

python -m scripts.bench.speculation FOLDER
"""

import argparse
import time
from dataclasses import replace
from statistics import median

from engine.local import Engine, EngineConfig, Options

_CODE = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item.quantity > 0:
            subtotal += item.price * item.quantity
    discount = 0.1 * subtotal if subtotal > 100 else 0
    tax = (subtotal - discount) * tax_rate
    return round(subtotal - discount + tax, 2)
"""
PROMPTS = {
    "Copying code": f"Repeat this code exactly:\n```python\n{_CODE}```",
    "Writing a story": "Write a short story about a lighthouse keeper.",
}


def decode(engine: Engine, prompt: str, tokens: int) -> tuple[list[int | None], float]:
    """The answer, and the milliseconds of CPU time for each token after the first."""
    request = engine.request([{"role": "user", "content": prompt}], Options(max_tokens=tokens, temperature=0))
    engine.add(request)
    outputs, started = list(engine.step().values()), time.process_time()
    while engine.scheduler.has_work:
        outputs += engine.step().values()
    return [output.token_id for output in outputs], 1e3 * (time.process_time() - started) / (len(outputs) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--speculate", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    config = EngineConfig(args.model)
    plain, guessing = Engine(config), Engine(replace(config, speculate=args.speculate))
    print("| Prompt | CPU ms a token, without | With | Ratio | Drafts accepted | Same answer |")
    print("| --- " * 6 + "|")
    for name, prompt in PROMPTS.items():
        before = replace(guessing.scheduler.counts)
        runs = [[decode(engine, prompt, args.tokens) for engine in (plain, guessing)] for _ in range(args.repeats)]
        slow, fast = (median(run[side][1] for run in runs) for side in range(2))
        counts = guessing.scheduler.counts
        accepted = (counts.accepted_tokens - before.accepted_tokens) // args.repeats
        drafted = (counts.drafted_tokens - before.drafted_tokens) // args.repeats
        same = "yes" if all(without[0] == with_[0] for without, with_ in runs) else "no"
        print(
            f"| {name} | {slow:.1f} | {fast:.1f} | {slow / fast:.2f} | {accepted} of {drafted} | {same} |", flush=True
        )


if __name__ == "__main__":
    main()
