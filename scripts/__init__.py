"""Tools for those who work on the project. None of them is part of the installed package."""

from scripts.moved import keep_old_paths

_BENCHMARKS = (
    "accuracy decode long_context peak_memory routing speculation step_overhead streaming targets transport waiting"
)

keep_old_paths(
    {f"scripts.bench_{name}": f"scripts.bench.{name}" for name in _BENCHMARKS.split()}
    | {"scripts.standin": "scripts.models.standin"}
)
