"""Medians, spread, ratios and verdicts, as data and as Markdown."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from benchmarks.environments import CONTENDERS, PEERS
from benchmarks.measure import FAMILIES, Sample, Workload

Row = dict[str, Any]

LEGEND = (
    "Each figure is a median, ± half the range of its samples. Ratio: how many times better "
    "haltwise is than the best peer that ran. Growth: its figure over that at the previous size."
)


@dataclass(slots=True)
class Series:
    """One contender's samples of one workload. One failure voids them all."""

    samples: list[Sample] = field(default_factory=list)
    error: str | None = None

    def summary(self) -> dict[str, Any]:
        if self.error:
            return {"error": self.error}
        figures = {}
        for unit in self.samples[0]:
            values = [sample[unit] for sample in self.samples]
            median = statistics.median(values)
            spread = (max(values) - min(values)) / 2 / abs(median) if median else 0
            figures[unit] = {"median": median, "spread": spread, "samples": values}
        return {"figures": figures}


def summarise(measured: dict[Workload, dict[str, Series]]) -> list[Row]:
    medians = {
        workload: {
            name: next(iter(series.summary()["figures"].values()))["median"]
            for name, series in by_name.items()
            if not series.error
        }
        for workload, by_name in measured.items()
    }
    return [
        {
            "name": workload.name,
            "title": workload.title,
            "compared": workload.contenders != ("haltwise",),
            "contenders": {name: series.summary() for name, series in by_name.items()},
            **_judge(workload, medians),
        }
        for workload, by_name in measured.items()
    ]


def _judge(workload: Workload, medians: dict[Workload, dict[str, float]]) -> Row:
    """`met` is None where there is no target, or a figure that it needs is missing."""
    ours = medians[workload].get("haltwise")
    peers = {name: value for name, value in medians[workload].items() if name in PEERS}
    best = (max if workload.rate else min)(peers, key=peers.get, default=None)
    ratio = growth = target = met = None
    if best and ours:
        ratio = ours / peers[best] if workload.rate else peers[best] / ours

    family = next(family for family in FAMILIES.values() if workload in family)
    smaller = family[: family.index(workload)]
    if (
        ours
        and smaller
        and not workload.ceiling
        and (before := medians.get(smaller[-1], {}).get("haltwise"))
    ):
        growth = ours / before

    if workload.target:
        target = f"ratio ≥ {workload.target:g}"
        met = None if ratio is None else ratio >= workload.target
    elif workload.flat:
        target = f"growth ≤ {workload.flat:g}"
        met = None if growth is None else growth <= workload.flat
    elif workload.ceiling:
        target = f"≤ {workload.ceiling:,g}"
        met = None if ours is None else ours <= workload.ceiling
    return {"best_peer": best, "ratio": ratio, "growth": growth, "target": target, "met": met}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(summary: dict[str, Any] | None, unit: str) -> str:
    if summary is None:
        return ""
    if "error" in summary:
        return "failed"
    figure = summary["figures"][unit]
    spread = f" ±{figure['spread']:.0%}" if len(figure["samples"]) > 1 else ""
    return number(figure["median"]) + spread


def _table(rows: list[Row]) -> str:
    names = [name for name in CONTENDERS if any(name in row["contenders"] for row in rows)]
    lines = [["Workload", "Unit", *names, "Best peer", "Ratio", "Growth", "Target", "Met"]]
    for row in rows:
        summaries = row["contenders"]
        units = next(
            (list(each["figures"]) for each in summaries.values() if "figures" in each), []
        )
        title = row["title"]
        verdict = [
            row["best_peer"] or "",
            *("" if row[key] is None else f"{row[key]:.2f}x" for key in ("ratio", "growth")),
            row["target"] or "",
            {True: "yes", False: "**no**", None: ""}[row["met"]],
        ]
        for unit in units or [""]:
            cells = [_cell(summaries.get(name), unit) for name in names]
            lines.append([title, unit, *cells, *verdict])
            title, verdict = "", [""] * len(verdict)

    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = []
    for head, *cells in columns:
        width = max(map(len, (head, *cells)))
        padded.append([text.ljust(width) for text in (head, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def failures(rows: list[Row]) -> list[str]:
    return [
        f"{name} failed {row['name']}: {' '.join(summary['error'].split())}"
        for row in rows
        for name, summary in row["contenders"].items()
        if "error" in summary
    ]


def markdown(report: dict[str, Any]) -> str:
    rows = report["workloads"]
    groups = ([row for row in rows if row["compared"] is compared] for compared in (True, False))
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    sections = [
        *(_table(group) for group in groups if group),
        "\n".join(f"- {failure}" for failure in failures(rows)),
        LEGEND,
        f"{report['machine']}. Python {report['python'].split()[0]}. "
        f"Repeats: {report['repeats']}. {versions}.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
