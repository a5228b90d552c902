"""Time psfluid beside every peer, print a Markdown table, and write the chart and the README's headlines.

    python benchmarks/cells.py [--rounds 3] [--seconds 6] [WORKLOAD:MODE ...]

Cells that are not named keep the figures of their last run here, from build/performance.json.
"""

import argparse
import json
import re
import runpy
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS, README, CHART = ROOT / "build/performance.json", ROOT / "README.md", ROOT / "docs/performance.svg"
compare = argparse.Namespace(**runpy.run_path(str(ROOT / "benchmarks/compare")))

CONTENDING = 0.75  # of the best peer's speed in the first round; a slower peer sits out the others
WORKLOADS = {
    "embed": "a large table",
    "ctr": "Criteo's DNN",
    "mlp": "dense layers",
    "lstm": "sequences",
    "tiny": "all overhead",
}
OURS, OVER_TCP = "psfluid", "psfluid over TCP"
NAMES = {
    "fluid18": "Fluid 1.8.5",
    "tf": "TensorFlow",
    "pytorch": "PyTorch",
    "ray_actor": "Ray actors",
    "paddle_fleet": "Paddle 2 fleet",
    "fbgemm": "FBGEMM",
}


def measure_cell(cell, rounds, seconds):
    """Each entrant's median figures, and the limit. Entrants take turns."""
    workload, mode = cell.split(":")
    entrants = compare.peers_in(workload, mode, compare.PEERS) | {OURS: (sys.executable, "psfluid_job", [])}
    if mode == "sync":
        entrants[OVER_TCP] = (sys.executable, "psfluid_job", ["--tcp"])
    runs = compare.take_turns(entrants, workload, mode, 1, seconds)
    speeds = {name: runs[name][0]["samples_per_s"] for name in runs.keys() & NAMES}
    behind = {name for name, speed in speeds.items() if speed < CONTENDING * max(speeds.values())}
    contenders = {name: entrant for name, entrant in entrants.items() if name not in behind}
    for name, more in compare.take_turns(contenders, workload, mode, rounds - 1, seconds).items():
        runs[name] += more
    figures = ("samples_per_s", "startup_s", "peak_rss_mb")
    medians = {name: {key: statistics.median(run[key] for run in runs[name]) for key in figures} for name in runs}
    return {"entrants": medians, "limit": compare.limit(workload)}


def comparisons(results):
    """(label, psfluid's figures, the best peer's name, all entrants' figures, the limit) for each line."""
    for ours, suffix in (OURS, ""), (OVER_TCP, " over TCP"):
        for cell in filter(results.__contains__, compare.CELLS):
            entrants = results[cell]["entrants"]
            if ours in entrants:
                best = max(entrants.keys() & NAMES, key=lambda name: entrants[name]["samples_per_s"])
                yield cell + suffix, entrants[ours], best, entrants, results[cell]["limit"]


def table(results):
    lines = [
        "| Cell | Samples/s | Best peer | Its samples/s | Ratio | Of the limit | First step | MB | Fluid's MB |",
        "| --- | --: | --- | --: | --: | --: | --: | --: | --: |",
    ]
    for label, ours, best, entrants, limit in comparisons(results):
        speed, theirs = ours["samples_per_s"], entrants[best]["samples_per_s"]
        share = f"{speed / limit:.0%}" if limit else ""
        lines.append(
            f"| {label} | {speed:,.0f} | {NAMES[best]} | {theirs:,.0f} | **{speed / theirs:.2f}** | {share} "
            f"| {ours['startup_s']:.1f} s | {ours['peak_rss_mb']:,.0f} | {entrants['fluid18']['peak_rss_mb']:,.0f} |"
        )
    return "\n".join(lines)


def ratios_of(results):
    return {
        label: ours["samples_per_s"] / entrants[best]["samples_per_s"]
        for label, ours, best, entrants, _ in comparisons(results)
    }


def headlines(ratios):
    lines = ["| Workload | Sync | Async | Sync over TCP | One process |", "| --- | --: | --: | --: | --: |"]
    for workload, gist in WORKLOADS.items():
        found = (ratios.get(f"{workload}:{mode}") for mode in ("sync", "async", "sync over TCP", "local"))
        lines.append(f"| `{workload}`: {gist} | {' | '.join(f'{ratio:.2f}' if ratio else '' for ratio in found)} |")
    return "\n".join(lines)


def chart(ratios):
    """A bar for each ratio, against a line where psfluid and the best peer are level."""
    left, pitch, unit = 160, 24, 420 / max(2, *ratios.values())
    height = 50 + pitch * len(ratios)
    shapes = [f'<rect width="640" height="{height}" fill="white"/>']
    for row, (label, ratio) in enumerate(ratios.items()):
        top, colour = 36 + pitch * row, "#2b6cb0" if ratio >= 1 else "#c05621"
        shapes += [
            f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{left}" y="{top}" width="{ratio * unit:.1f}" height="17" fill="{colour}"/>',
            f'<text x="{left + max(ratio, 1) * unit + 6:.1f}" y="{top + 13}">{ratio:.2f}</text>',
        ]
    shapes += [
        f'<path d="M{left + unit:.1f} 28V{height - 10}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{left + unit:.1f}" y="20" text-anchor="middle">the best peer</text>',
    ]
    style = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" {style}>'
    return "\n".join([head, *shapes, "</svg>", ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cells", nargs="*", default=compare.CELLS, metavar="WORKLOAD:MODE")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", default="6")
    args = parser.parse_args()
    RESULTS.parent.mkdir(exist_ok=True)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for cell in args.cells:
        results[cell] = measure_cell(cell, args.rounds, args.seconds)
        RESULTS.write_text(json.dumps(results, indent=1))
        print(*table({cell: results[cell]}).splitlines()[2:], sep="\n", file=sys.stderr)
    print(table(results))
    ratios = ratios_of(results)
    README.write_text(re.sub(r"(?m)^\| Workload \| Sync .*(\n\|.*)*", headlines(ratios), README.read_text()))
    CHART.write_text(chart(ratios))


if __name__ == "__main__":
    main()
