"""Plot the results of `vllm-kimi bench --output`.

uv run --with matplotlib python benchmarks/plot.py benchmarks/results/*.json docs/dev/performance.svg
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot


def plot(results: list[Path], picture: Path) -> None:
    lines = defaultdict(list)
    for row in (row for path in results for row in json.loads(path.read_text())):
        backend, timing = ("adaptive", row["peers"]["adaptive"]) if "adaptive" in row["peers"] else ("w4a8", row)
        if row["stock_us"] and timing["us"]:
            label = "{}: {gpu}, {model}, {format}, {routing}".format(backend, **row)
            lines[label].append((row["tokens"], row["stock_us"] / timing["us"]))
    figure, axes = pyplot.subplots(figsize=(9, 5), layout="constrained")
    for label, points in lines.items():
        axes.semilogx(*zip(*sorted(points), strict=True), "o-", base=2, label=label)
    axes.axhline(1, color="grey")
    axes.set(xlabel="Tokens", ylabel="Stock's time / the plugin's time")
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(picture)


if __name__ == "__main__":
    *inputs, output = map(Path, sys.argv[1:])
    plot(inputs, output)
