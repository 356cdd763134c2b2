"""Turns results into the tables and the chart of the docs."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.race import fastest_peer, is_peer, speed_up
from benchmarks.rows import CUDNN, INTERFACES, OURS, ROWS, SORTED

_TITLES = {
    "wide": "Other sizes and options",
    "jobs": "Other jobs",
    "operations": "Sequence operations",
    "speech": "Speech",
}


def write_docs(results: dict[str, Any], docs: Path) -> None:
    machine = results["machine"]
    stem = f"speed-{machine['platform']}"
    suite = " gpu" * (machine["platform"] == "gpu")
    versions = ", ".join(map(" ".join, machine["versions"].items()))
    lines = [
        f"# Speed on {machine['name']}",
        "",
        f"`python -m benchmarks{suite} --write` writes this page, "
        "and [Speed](speed.md) gives the method. "
        f"Times are milliseconds for a batch. The race's libraries are {versions}. "
        f"The floor assumes {machine['peak'] / 1e9:,.0f} GFLOP/s, "
        "the best that a matrix product reached.",
        "",
        f"![Speed-up over the fastest peer]({stem}.svg)",
        *_race(results),
        *_origins(results, "race", "gpu"),
        *_gpu_peers(results),
        *_interfaces(results),
        *_models(results),
        *_origins(results, "models"),
    ]
    for suite, title in _TITLES.items():
        lines += _table(
            title,
            "Row|Mode|jaxseq|Fastest peer|Speed-up",
            [_cells(*x) for x in _select(results, suite)],
        )
        lines += _origins(results, suite)
    lines += _profiles(results)
    lines += _table(
        "Compile time and memory", "What|Cost", [list(x) for x in results.get("costs", {}).items()]
    )
    (docs / f"{stem}.md").write_text("\n".join(lines) + "\n")
    _chart(results, docs / f"{stem}.svg")


def _select(results: dict[str, Any], *suites: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for name, row in ROWS.items():
        if row.suite in suites:
            yield from ((name, mode, x) for mode, x in results["rows"].get(name, {}).items())


def _origins(results: dict[str, Any], *suites: str) -> list[str]:
    """Says where a table's rows were measured, and names those that differ from most."""
    names = defaultdict(list)
    for name, _, result in _select(results, *suites):
        names[result["origin"]].append(name)
    if not names:
        return []
    usual, *others = sorted(names, key=lambda origin: -len(names[origin]))
    exceptions = (f"; {', '.join(dict.fromkeys(names[x]))} on {x}" for x in others)
    return ["", f"Measured on {usual}{''.join(exceptions)}."]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cells(name: str, mode: str, result: dict[str, Any]) -> list[str]:
    ms, peer = result["ms"], fastest_peer(result["ms"])
    ratio = f"{speed_up(ms):.2f}x" + " (slower)" * (speed_up(ms) < 1)
    return [name, mode, _number(ms[OURS]), f"{_number(ms[peer])} ({peer})", ratio]


def _table(title: str, header: str, rows: list[list[str]]) -> list[str]:
    grid = [header.split("|"), ["---"] * len(header.split("|")), *rows]
    return ["", f"## {title}", "", *(f"| {' | '.join(cells)} |" for cells in grid)] if rows else []


def _race(results: dict[str, Any]) -> list[str]:
    rows, race = [], list(_select(results, "race", "gpu"))
    for name, mode, result in race:
        floor = 1e3 * ROWS[name].workload.operations(mode == "train") / results["machine"]["peak"]
        extra = result["ms"][SORTED], floor, result["first_call_seconds"]
        rows.append(_cells(name, mode, result) + list(map(_number, extra)))
    ragged = [(ROWS[name].workload, x["ms"]) for name, _, x in race if name != "lstm-full"]
    means = {
        "ragged recurrent rows": [speed_up(ms) for job, ms in ragged if job.recurrent],
        "Transformer rows": [speed_up(ms) for job, ms in ragged if not job.recurrent],
        "ragged rows against hand-sorted PyTorch": [ms[SORTED] / ms[OURS] for _, ms in ragged],
    }
    summary = "; ".join(
        f"{title} {statistics.geometric_mean(x):.2f}x" for title, x in means.items() if x
    )
    header = "Row|Mode|jaxseq|Fastest peer|Speed-up|Hand-sorted|Floor|First call, s"
    return [*_table("The race", header, rows), "", f"Geometric means: {summary}."]


def _gpu_peers(results: dict[str, Any]) -> list[str]:
    race = list(_select(results, "gpu"))
    peers = list(dict.fromkeys(x for *_, result in race for x in result["ms"] if is_peer(x)))
    rows = [
        [name, mode, *(_number(x["ms"][who]) if who in x["ms"] else "" for who in (OURS, *peers))]
        for name, mode, x in race
    ]
    return _table("Every peer", "|".join(["Row", "Mode", OURS, *peers]), rows)


def _interfaces(results: dict[str, Any]) -> list[str]:
    rows, race = [], list(_select(results, "race", "gpu"))
    shown = [x for x in (*INTERFACES, CUDNN) if any(x in result["ms"] for *_, result in race)]
    for name, mode, result in race:
        ms = result["ms"]
        bases = [ms.get("ONNX Runtime") if x.endswith("exported") else ms[OURS] for x in shown]
        rows.append(
            [
                name,
                mode,
                *(
                    f"{ms[x] / base:.2f}" if x in ms and base else ""
                    for x, base in zip(shown, bases, strict=True)
                ),
            ]
        )
    header = "|".join(["Row", "Mode", *(x.removeprefix(f"{OURS} ") for x in shown)])
    note = (
        "Each time is a multiple of the jitted function's on a `Ragged`, "
        "but an exported model's is a multiple of PyTorch's export."
    )
    return [*_table("Interfaces", header, rows), "", note]


def _models(results: dict[str, Any]) -> list[str]:
    rows = []
    for name, mode, result in _select(results, "models"):
        ms = result["ms"]
        others = [f"{_number(ms[x])} ({x})" for x in ms if x not in (OURS, fastest_peer(ms))]
        first_call = _number(result["first_call_seconds"])
        rows.append([*_cells(name, mode, result), ", ".join(others), first_call])
    header = "Row|Mode|jaxseq|Fastest peer|Speed-up|Other peer|First call, s"
    return _table("Published models", header, rows)


def _profiles(results: dict[str, Any]) -> list[str]:
    profiles = {
        (name, mode): x["profile"]
        for suite in ("race", "models", *_TITLES)
        for name, mode, x in _select(results, suite)
        if x.get("profile")
    }
    header = "|".join(["Row", "Mode", *next(iter(profiles.values()), ())])
    rows = [[*row, *map(_number, profile.values())] for row, profile in profiles.items()]
    return _table("Profiles of the slower rows", header, rows)


def _chart(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes, race = figure.subplots(), list(_select(results, "race", "gpu"))
    names = list(dict.fromkeys(name for name, *_ in race))
    for mode, shift in (("infer", -0.2), ("train", 0.2)):
        ratios = {names.index(name) + shift: speed_up(x["ms"]) for name, m, x in race if m == mode}
        axes.bar_label(
            axes.barh(list(ratios), list(ratios.values()), 0.38, label=mode), fmt=" {:.1f}x"
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        yticks=range(len(names)),
        yticklabels=names,
        xlabel="speed-up over the fastest peer",
        xmargin=0.1,
    )
    axes.set_title(results["machine"]["name"], fontsize=10)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxseq"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
