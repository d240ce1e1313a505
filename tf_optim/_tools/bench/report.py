"""Benchmark results as text and as a plot."""

import pathlib
from collections.abc import Sequence

from tf_optim._tools.bench.timing import Result


def as_text(result: Result) -> str:
    width = max((len(row.name) for row in result.rows), default=0)
    lines = [result.title, f"  {'':{width}}  ms/step  first step, s  bytes/param  time over"]
    for row in result.rows:
        size = row.state_bytes_per_parameter
        ratio = "" if row.against == row.name else f"{row.ratio:.3g}x {row.against}"
        if ratio and row.net_ratio is not None:
            ratio += f", {row.net_ratio:.3g}x net of the overhead"
        lines.append(
            f"  {row.name:{width}}  {row.milliseconds:7.2f}  {row.first_step_seconds:13.2f}  "
            f"{'' if size is None else format(size, '.2f'):>11}  {ratio}".rstrip()
        )
    lines += [f"  {name}: skipped, it needs {need}" for name, need in result.missing.items()]
    return "\n".join(lines)


def plot(results: Sequence[Result], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and rarely needed

    heights = [len(result.rows) + 1 for result in results]
    figure = Figure(figsize=(8, 0.24 * sum(heights) + 0.6 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, result in zip(panels, results, strict=True):
        names = [row.name for row in result.rows]
        colors = ["tab:blue" if name.startswith("tf_optim") else "silver" for name in names]
        bars = panel.barh(names, [row.milliseconds for row in result.rows], color=colors)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set_title(f"{result.title} (ms per step)", loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
