"""The results as a Markdown table and as a chart."""

from pathlib import Path

from scripts.bench.targets.results import Results, TargetRow


def table(results: Results) -> str:
    lines = ["| Work | Model | Measured | Target | Met | From |", "| --- | --- | --- | --- | --- | --- |"]
    for work in _works(results):
        for model, rows in results.items():
            if row := rows.get(work):
                met = "" if row.margin is None else "yes" if row.margin >= 1 else "no"
                lines.append(f"| {work} | `{model}` | {row.show(row.value)} | {_target(row)} | {met} | {row.detail} |")
    return "\n".join(lines)


def chart(results: Results, path: Path) -> None:
    """A bar for each row and model, on a scale where every target lies at 1."""
    from matplotlib.figure import Figure

    targeted = {row.work: row for rows in results.values() for row in rows.values() if row.margin}
    works = [work for work in _works(results) if work in targeted]
    figure = Figure(figsize=(10, 1.5 + 0.22 * len(works) * max(1.5, len(results))), layout="constrained")
    axes, height, longest = figure.add_subplot(), 0.8 / len(results), 3.0
    for index, (model, rows) in enumerate(results.items()):
        shown = [(row, row.margin) for row in rows.values() if row.margin]
        places = [works.index(row.work) - 0.4 + (index + 0.5) * height for row, _ in shown]
        bars = axes.barh(places, [min(margin, longest) for _, margin in shown], height, label=model)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.bar_label(bars, [row.show(row.value) for row, _ in shown], padding=3, fontsize=8, bbox=backing)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(works)), [f"{work} ({_target(targeted[work])})" for work in works], fontsize=9)
    axes.set(
        xlim=(0, 1.15 * longest), xlabel=f"Result against its target: met from the line on, cut off at {longest:g}"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(results), frameon=False)
    figure.savefig(path, dpi=100)


def _works(results: Results) -> list[str]:
    return list(dict.fromkeys(work for rows in results.values() for work in rows))


def _target(row: TargetRow) -> str:
    return "" if row.target is None else ("under " if row.ceiling else "") + row.show(row.target)
