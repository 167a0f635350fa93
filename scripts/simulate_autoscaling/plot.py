"""A panel for each comparison: late requests against GPU-hours."""

import math
from collections.abc import Sequence
from pathlib import Path

from scripts.simulate_autoscaling.study import Comparison

COLUMNS = 3


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, PercentFormatter

    rows, columns = math.ceil(len(comparisons) / COLUMNS), min(len(comparisons), COLUMNS)
    figure = Figure(figsize=(10, 3 * rows + 0.4), layout="constrained")
    for index, comparison in enumerate(comparisons):
        axes = figure.add_subplot(rows, columns, index + 1)
        for label, results, style, colour in (
            ("requests, best settings for this traffic", list(comparison.requests.values()), ".-", "0.45"),
            ("requests, default", [comparison.requests_default], "s", "black"),
            ("load, default", [comparison.load], "o", "tab:red"),
        ):
            hours, late = [result.gpu_hours for result in results], [1 - result.within for result in results]
            axes.plot(hours, late, style, color=colour, label=None if index else label)
        axes.set(title=f"{comparison.shape}, up to {comparison.most_replicas:,} replicas", yscale="log")
        axes.set(ylim=(0.002, 0.2), yticks=[0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2])
        axes.yaxis.set(major_formatter=PercentFormatter(1, decimals=1), minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    figure.supxlabel("GPU-hours")
    figure.supylabel("Requests that miss the target")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
