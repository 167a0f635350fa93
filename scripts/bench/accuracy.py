"""What each precision costs in accuracy, memory and time, on a checkpoint with trained weights.

Each answers the same questions greedily, and transformers in float32 is then made to give the same tokens. With
--scenes the questions are those of the toy model, and right answers are counted too.
"""

import argparse
import time
from contextlib import closing
from statistics import fmean
from typing import Any

from deployments.cli.verify.reference import Reference
from engine.local import Engine, EngineConfig, Messages, Options
from engine.runtime.ranks import ThreadRanks
from scripts.demo_model.scenes import unseen_examples
from scripts.demo_model.score import png_file

PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "int8": {"quantize": "int8"},
    "fp8": {"quantize": "fp8"},
    "nf4": {"quantize": "bitsandbytes-nf4"},
    "fp4": {"quantize": "bitsandbytes-fp4"},
    "bfloat16-cache": {"kv_cache_dtype": "bfloat16"},
    "fp8-cache": {"kv_cache_dtype": "fp8_e4m3fn"},
}
_TOPICS = "tides vaccines inflation recursion volcanoes chess bread telescopes".split()
_ASKS = ("Explain {} to a child.", "List three common mistakes that people make about {}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--scenes", type=int, metavar="COUNT")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    args = parser.parse_args()

    examples = unseen_examples(args.scenes, seed=5) if args.scenes else []
    contents: list[Any] = [[*map(png_file, example.images), example.question] for example in examples]
    contents = contents or [ask.format(topic) for topic in _TOPICS for ask in _ASKS]
    chats: list[Messages] = [[{"role": "user", "content": content}] for content in contents]
    options = Options(max_tokens=48, temperature=0, logprobs=True, top_logprobs=5)
    reference = Reference(args.model)

    print("| Precision | Weights, MiB | Seconds | Tokens | Same likeliest token | Mean gap | Right answers |")
    print("| --- " * 7 + "|")
    for name in args.precisions:
        with closing(Engine(EngineConfig(args.model, prefix_caching=False, **PRECISIONS[name]))) as engine:
            assert isinstance(engine.ranks, ThreadRanks)
            weights, started = engine.ranks.runners[0].budget.weights, time.perf_counter()
            answers = engine.generate([engine.request(chat, options) for chat in chats])
            seconds = time.perf_counter() - started
        same, gaps = [], []
        for chat, answer in zip(chats, answers, strict=True):
            for output, exact in zip(answer.outputs, reference.logprobs(chat, answer.token_ids), strict=True):
                same.append(output.token_id == int(exact.argmax()))
                gaps += [abs(logprob - float(exact[token_id])) for token_id, logprob in output.top_logprobs]
        right = sum(answer.text == example.answer for answer, example in zip(answers, examples, strict=False))
        cells = f"{weights / 2**20:.1f} | {seconds:.1f} | {len(same)} | {fmean(same):.1%} | {fmean(gaps):.2g}"
        print(f"| {name} | {cells} | {f'{right} of {len(examples)}' if examples else ''} |", flush=True)


if __name__ == "__main__":
    main()
