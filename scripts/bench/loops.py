"""How soon loops are ended, what that costs, how often real text is mistaken for one, and how well repair works.

python -m scripts.models.standin smollm FOLDER
python -m scripts.bench.loops FOLDER

`cost` and `repair` run the model, and `repair` needs trained weights. The other parts use only its tokenizer.
"""

import argparse
import random
import sys
import sysconfig
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

import tokenizers

from engine.local import Chat, Engine, EngineConfig, Message, Options
from engine.prompt.repetition import AUTO, MAX_RETRIES
from engine.scheduling.loops import LoopDetector
from engine.types import LoopRule
from scripts.bench.repetitive_text import NOTATIONS, samples, table

Encode = Callable[[str], list[int]]

PARTS = ("delay", "alarms", "limits", "cost", "repair")
SUFFIXES = (".md", ".rst", ".txt", ".html", ".json", ".csv", ".py", ".h")
ANSWER_TOKENS = 4096  # files are cut into answers of this length
# For comparison: the most lenient setting of vLLM's rule that also ends a period of 64 within 400 tokens.
COUNTING = LoopRule(1, 64, 6)
OPENINGS = [
    "Invoice 2291\nBill to:",
    "Table 3. Results of the survey\n\n| Region |",
    "Chapter 1\n\nThe house stood",
    "References\n\n[1]",
    "Minutes of the meeting of",
    "Terms and conditions\n\nThe customer",
    "Abstract\n\nWe study",
    "Dear Sir or Madam,\n\n",
    "Ingredients:\n\n-",
    "Safety instructions\n\nDo not",
    "Annual report\n\nThe company",
    "Index\n\nA",
    "Frequently asked questions\n\nQ:",
    "The patient was admitted",
    "<table>\n<tr><td>Name</td>",
    "Installation\n\nTo install",
]


def ended_at(token_ids: Iterable[int], rule: LoopRule = AUTO) -> int | None:
    """The length at which an answer of these tokens is ended, if it is."""
    push = LoopDetector(rule).push
    return next((length for length, token_id in enumerate(token_ids, 1) if push(token_id)), None)


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(head)} |\n{'| --- ' * len(head)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def real_answers(folders: list[Path], encode: Encode, files: int) -> Iterator[tuple[Path, list[int]]]:
    """A seeded choice of up to `files` files of each kind, of which it reads the first 40,000 characters."""
    found = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES)
    for suffix in SUFFIXES:
        paths = [path for path in found if path.suffix == suffix and path.is_file()]
        for path in random.Random(0).sample(paths, min(files, len(paths))):
            with path.open(encoding="utf-8", errors="replace") as file:
                token_ids = encode(file.read(40_000))
            yield from ((path, token_ids[i : i + ANSWER_TOKENS]) for i in range(0, len(token_ids), ANSWER_TOKENS))


def delay(text: list[int]) -> None:
    """Each loop is a run of real text that starts to repeat after up to 2,000 tokens of that text."""
    rng = random.Random(0)

    def one(period: int) -> float:
        before = rng.randrange(2000)
        answer = text[:before] + text[before : before + period] * (8000 // period)
        return (ended_at(answer) or float("inf")) - before

    groups = {"1 to 64": range(1, 65), "128": [128], "512": [512], "1,024": [1024]}
    delays = {name: [one(period) for period in periods for _ in range(10)] for name, periods in groups.items()}
    head = ["Period", "Loops", "Most tokens from a loop's start to its end"]
    print_table(head, ((name, len(each), max(each)) for name, each in delays.items()))


def alarms(answers: list[tuple[Path, list[int]]], encode: Encode) -> None:
    kinds: dict[str, list[list[int]]] = defaultdict(list)
    for path, token_ids in answers:
        kinds[f"Real `{path.suffix}` files"].append(token_ids)
    for kind, text in samples(100):
        kinds[kind].append(encode(text))
    rows = (
        (kind, len(texts), sum(map(len, texts)), *(sum(bool(ended_at(t, r)) for t in texts) for r in (AUTO, COUNTING)))
        for kind, texts in kinds.items()
    )
    print_table(["Text", "Answers", "Tokens", "Ended by `auto`", "Ended by 6 copies of up to 64 tokens"], rows)
    for path in dict.fromkeys(path for path, token_ids in answers if ended_at(token_ids)):
        print(f"auto ended part of {path}", file=sys.stderr)


def limits(encode: Encode) -> None:
    def most(text: Callable[[int], str]) -> int:
        return bisect_left(range(1, 1000), True, key=lambda size: bool(ended_at(encode(text(size)))))

    def blank_rows(name: str, cells: int) -> int:
        return most(lambda rows: NOTATIONS[name](table(rows, cells, "", labels=False)))

    def row(name: str) -> tuple[object, ...]:
        zeros = most(lambda cells: NOTATIONS[name](table(2, 1 + cells, "0", labels=True)))
        return name, zeros, blank_rows(name, 3), blank_rows(name, 8)

    head = ["Notation", "Most zeros in a labelled row", "Most blank rows of 3 cells", "Most blank rows of 8 cells"]
    print_table(head, map(row, NOTATIONS))
    print(f"\nMost zeros in a JSON list: {most(lambda count: str([0] * count))}")
    print(f"Most spaced dots in a line: {most(lambda count: 'Index' + ' .' * count)}")


def raw(text: str) -> Chat:
    return Chat([Message("user", [text])], form="raw")


def step_seconds(engine: Engine, sequences: int) -> float:
    """The median decode step, without detection and with a short context, where a step is at its quickest."""
    for _ in range(sequences):
        engine.add(engine.request(raw(OPENINGS[0]), Options(max_tokens=40, temperature=0, ignore_eos=True)))
    steps = []
    while engine.core.has_work:
        steps.append(engine.core.step())
    return median(step.seconds for step in steps if step.plan.only_decodes and len(step.outputs) == sequences)


def cost(engine: Engine, text: list[int]) -> None:
    """The detector is timed alone, since the difference between two steps' times would be lost in their noise."""
    steps = {sequences: step_seconds(engine, sequences) for sequences in (1, 32)}
    almost = [token_id for i in range(len(text) // 400) for token_id in [0] * 399 + [1 + i]]

    def row(name: str, token_ids: list[int], rule: LoopRule) -> tuple[str, ...]:
        runs = []
        for _ in range(5):
            started = time.perf_counter()
            length = ended_at(token_ids, rule) or len(token_ids)
            runs.append((time.perf_counter() - started) / length)
        seconds = median(runs)
        return name, f"{1e6 * seconds:.2f}", *(f"{n * seconds / step:.3%}" for n, step in steps.items())

    cases = [
        ("`auto`, real text", text, AUTO),
        ("`auto`, runs of 399 equal tokens", almost, AUTO),
        ("2 copies of 200 to 1,000,000 tokens, real text", text, LoopRule(200, 10**6, 2)),
    ]
    shares = [f"Share of a step of {n} ({1e3 * step:.1f} ms)" for n, step in steps.items()]
    print_table(["Rule and text", "µs a token", *shares], (row(*case) for case in cases))


def repair(engine: Engine, tokens: int, seeds: int) -> None:
    """Greedy continuations of a page's opening, which a small model often turns into real loops."""
    options = Options(max_tokens=tokens, temperature=0, repetition_detection="auto")
    first = engine.generate([engine.request(raw(opening), options) for opening in OPENINGS])
    loops = {opening: loop for opening, done in zip(OPENINGS, first, strict=True) if (loop := done.outputs[-1].loop)}
    print(f"\nOf {len(OPENINGS)} answers, {len(loops)} ended in a loop. Periods: {[p for _, p in loops.values()]}")
    again = (replace(options, repetition_retries=MAX_RETRIES, seed=seed) for seed in range(seeds))
    repaired = engine.generate([engine.request(raw(opening), each) for each in again for opening in loops])
    endings = Counter((done.answer.finish.retries, done.finish_reason) for done in repaired)
    print_table(["Retries", "Finish reason", "Answers"], ((*key, count) for key, count in sorted(endings.items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    installed = [Path(sysconfig.get_path("purelib"))]
    parser.add_argument("--text", nargs="+", type=Path, default=installed, help="Default: the installed packages.")
    parser.add_argument("--files", type=int, default=300, help="Of each kind.")
    parser.add_argument("--tokens", type=int, default=800, help="The longest answer in `repair`.")
    parser.add_argument("--seeds", type=int, default=5, help="For each loop in `repair`.")
    args = parser.parse_args()
    tokenizer = tokenizers.Tokenizer.from_file(str(args.model / "tokenizer.json"))
    engine = cache(lambda: Engine(EngineConfig(str(args.model), max_batch_total_tokens=32768)))

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    text = encode("".join(path.read_text() for path in sorted(Path(__file__).parents[2].glob("docs/*.md"))))[:32768]
    parts: dict[str, Callable[[], None]] = {
        "delay": lambda: delay(text),
        "alarms": lambda: alarms(list(real_answers(args.text, encode, args.files)), encode),
        "limits": lambda: limits(encode),
        "cost": lambda: cost(engine(), text),
        "repair": lambda: repair(engine(), args.tokens, args.seeds),
    }
    for name in args.parts:
        parts[name]()


if __name__ == "__main__":
    main()
