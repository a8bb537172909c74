"""Draw the results of `benchmarks.compare`: a panel per workload, each trainer at its faster precision.

python -m benchmarks.plot maxtrain_runs/compare.json --output docs/performance.png
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.scoreboard import Row

COLOURS = {"maxtrain": "#1f6feb", "PyTorch": "#e8743b", "MaxText": "#6e7781"}


def draw(axes: Axes, rows: Sequence[Row]) -> None:
    """One workload. The right edge is the machine's matmul limit."""
    best: dict[str, Row] = {}
    for row in sorted(
        rows,
        key=lambda row: (list(COLOURS).index(row.trainer), row.keeps_freed_memory, row.tokens_per_second),
    ):
        best[row.trainer + (" + allocator" if row.keeps_freed_memory else "")] = row
    for label, row in best.items():
        alpha = 0.55 if row.keeps_freed_memory else 1.0
        bars = axes.barh(label, 100 * row.share_of_limit, color=COLOURS[row.trainer], alpha=alpha)
        axes.bar_label(bars, [row.problem or f"{row.tokens_per_second:,.0f}"], padding=3, fontsize=9)
    axes.set(title=rows[0].workload, xlim=(0, 100), ylim=(len(best) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, nargs="+", help="one file, or one for each workload")
    parser.add_argument("--output", type=Path, default=Path("maxtrain_runs/compare.png"), help="PNG or SVG")
    options = parser.parse_args()

    by_workload: dict[str, list[Row]] = {}
    for path in options.results:
        for saved in json.loads(path.read_text())["rows"]:
            by_workload.setdefault(saved["workload"], []).append(Row(**saved))
    figure = Figure(figsize=(1.5 + 2.8 * len(by_workload), 2.6), layout="constrained")
    panels = figure.subplots(ncols=len(by_workload), sharey=True, squeeze=False)[0]
    for axes, rows in zip(panels, by_workload.values(), strict=True):
        draw(axes, rows)
    figure.supxlabel("Bars: % of the machine's matmul limit. Labels: training tokens/s.", fontsize=10)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
