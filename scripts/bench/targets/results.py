"""The rows of the table, and the file that keeps them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median


@dataclass(frozen=True)
class TargetRow:
    work: str  # also the row's key
    value: float
    target: float | None
    detail: str  # the figures that the value came from
    unit: str = "times"
    ceiling: bool = False  # whether the value must stay under the target
    samples: dict[str, list[float]] = field(default_factory=dict)

    @property
    def margin(self) -> float | None:
        """At 1 the target is just met, and more is better."""
        if self.target is None:
            return None
        return self.target / self.value if self.ceiling else self.value / self.target

    def show(self, number: float) -> str:
        return f"{number:.0%}" if self.unit == "%" else f"{number:.2f} {self.unit}"


Results = dict[str, dict[str, TargetRow]]  # by model and work


def compared(work: str, target: float, unit: str, ours: list[float], name: str, theirs: list[float]) -> TargetRow:
    """How many times as fast ours is, from samples that are seconds ("s") or else rates."""
    our, their = median(ours), median(theirs)
    ratio = their / our if unit == "s" else our / their
    detail = f"{_rounded(our)} against {_rounded(their)} {unit} ({name})"
    return TargetRow(work, ratio, target, detail, samples={"ours": ours, name: theirs})


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def load(path: Path) -> Results:
    saved = json.loads(path.read_text()) if path.exists() else {}
    return {model: {row["work"]: TargetRow(**row) for row in rows} for model, rows in saved.items()}


def add(path: Path, model: str, row: TargetRow) -> None:
    results = load(path)
    results.setdefault(model, {})[row.work] = row
    saved = {name: [asdict(each) for each in rows.values()] for name, rows in results.items()}
    draft = path.with_name(f"{path.name}.part")  # so that a run that is cut off leaves a whole file
    draft.write_text(json.dumps(saved, indent=2) + "\n")
    draft.replace(path)
