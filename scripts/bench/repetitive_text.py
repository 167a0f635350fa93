"""Text that repeats itself and is no loop: tables with equal cells, lines of dots, rules and zeros."""

import json
import random
from collections.abc import Callable, Iterator

Table = list[list[str]]

_WORDS = "North South Revenue Costs Assets Trial Control Sodium Method Results Appendix Total Other Net Sample".split()
_FILLERS = ["", "0", "0.00", "-", "N/A", "Yes", "✓"]


def markdown(table: Table) -> str:
    head, *rows = table
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def html(table: Table) -> str:
    rows = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>\n" for row in table)
    return f"<table>\n{rows}</table>"


def latex(table: Table) -> str:
    rows = "".join(" & ".join(row) + " \\\\\n\\hline\n" for row in table)
    return f"\\begin{{tabular}}{{{'|c' * len(table[0])}|}}\n\\hline\n{rows}\\end{{tabular}}"


def otsl(table: Table) -> str:
    return "".join("".join(f"<fcel>{cell}" if cell else "<ecel>" for cell in row) + "<nl>" for row in table)


NOTATIONS: dict[str, Callable[[Table], str]] = {"Markdown": markdown, "HTML": html, "LaTeX": latex, "OTSL": otsl}


def table(rows: int, columns: int, cell: str, labels: bool) -> Table:
    """Under its head, every cell is `cell`, apart from the rows' labels."""
    head = [f"{_WORDS[i % len(_WORDS)]} {i}" for i in range(columns)]
    return [head, *([f"Item {i}" if labels else cell, *[cell] * (columns - 1)] for i in range(rows))]


def samples(count: int, seed: int = 0) -> Iterator[tuple[str, str]]:
    """`count` texts of each kind, with the kind's name."""
    rng = random.Random(seed)
    for _ in range(count):
        for name, write in NOTATIONS.items():
            equal = table(rng.randint(5, 60), rng.randint(3, 31), rng.choice(_FILLERS), labels=True)
            yield f"{name}: up to 60 labelled rows of up to 30 equal cells", write(equal)
            form = table(rng.randint(2, 20), rng.randint(2, 8), "", labels=False)
            yield f"{name}: a form with up to 20 blank rows of up to 8 cells", write(form)
        dots = rng.choice([".", ". ", "·", "…", "_"])
        lines = (f"{i} {rng.choice(_WORDS)} {dots * rng.randint(20, 120)} {3 * i}\n" for i in range(1, 41))
        yield "Contents with lines of up to 120 dots", "".join(lines)
        rule = rng.choice("-=_*─═") * rng.randint(40, 160)
        yield "Rules of up to 160 characters", "".join(f"{word}\n{rule}\n" for word in _WORDS)
        zeros = {word: [rng.choice([0, 0.0, None])] * rng.randint(4, 64) for word in _WORDS}
        yield "JSON with lists of up to 64 zeros or nulls", json.dumps(zeros, indent=rng.choice([None, 2]))
