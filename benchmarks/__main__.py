"""Races jaxseq against its peers. Run nothing else meanwhile."""

import argparse
import contextlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import costs
from benchmarks.race import Race, speed_up
from benchmarks.rows import OURS, ROWS

_ROOT = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    suites = [*dict.fromkeys(row.suite for row in ROWS.values()), "costs"]
    parser.add_argument(
        "chosen",
        nargs="*",
        metavar="SUITE_OR_ROW",
        default=[suite for suite in suites if suite != "gpu"],
        help=f"of {', '.join(suites)} (default: all but gpu)",
    )
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="leave out the others")
    parser.add_argument(
        "--treebank", help="a CoNLL-U training file, for tagger-epoch and the suite models"
    )
    parser.add_argument("--write", action="store_true", help="put the figures in the docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.chosen) - {*suites, *ROWS}:
        parser.error(f"no such suite or row: {', '.join(unknown)}")
    needs_texts = {"models", *(name for name, row in ROWS.items() if row.suite == "models")}
    if not arguments.treebank and needs_texts & set(arguments.chosen):
        print("The suite models sits out: it needs --treebank.")
        arguments.chosen = [name for name in arguments.chosen if name not in needs_texts]
    os.environ["JAXSEQ_TREEBANK"] = arguments.treebank or ""

    machine = _alone(costs.describe_machine)
    if machine["platform"] != "gpu" and any(x.startswith("gpu") for x in arguments.chosen):
        parser.error(f"the suite gpu needs a GPU, and JAX found {machine['name']}")
    path = _ROOT / "results" / f"{machine['platform']}.json"
    results = json.loads(path.read_text()) if path.exists() else {"machine": machine, "rows": {}}
    if any(results["machine"][key] != machine[key] for key in ("name", "versions")):
        # The race's floors and chart belong to one machine. Other rows name their own.
        kept = {x: y for x, y in results["rows"].items() if ROWS[x].suite not in ("race", "gpu")}
        results = {"machine": machine, "rows": kept}
    results["machine"]["peak"] = max(results["machine"]["peak"], machine["peak"])
    for _ in _measure(arguments.chosen, arguments.only, results):
        if arguments.write:
            path.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.write:
        from benchmarks.report import write_docs

        write_docs(results, _ROOT.parent / "docs")


def _measure(chosen: list[str], only: list[str] | None, results: dict[str, Any]) -> Iterator[None]:
    """Fills in `results`, and yields after each figure."""
    described = subprocess.run(["git", "describe", "--always"], cwd=_ROOT, capture_output=True)
    commit = described.stdout.decode().strip()  # It is empty outside a checkout.
    machine = results["machine"]
    origin = f"{machine['name']} with jax {machine['versions']['jax']}"
    origin += commit and f", at commit {commit}"
    names = [name for name, row in ROWS.items() if {name, row.suite} & set(chosen)]
    with contextlib.closing(Race()) as race:
        for name, mode in _in_turn(race, names, only):
            if result := race.run(name, mode, only):
                times = ", ".join(f"{x} {t:.4g}" for x, t in result["ms"].items())
                print(f"{name} {mode}: {speed_up(result['ms']):.2f}x; {times}", flush=True)
                results["rows"].setdefault(name, {})[mode] = result | {"origin": origin}
                yield
    for name, measure in costs.COSTS.items() if "costs" in chosen else ():
        results.setdefault("costs", {})[name] = cost = _alone(measure)
        print(f"{name}: {cost}", flush=True)
        yield


def _in_turn(race: Race, names: list[str], only: list[str] | None) -> Iterator[tuple[str, str]]:
    """Each row and mode. A GPU's memory holds all its rows at once, in one mode."""
    on_gpu = [name for name in names if ROWS[name].suite == "gpu"]
    yield from ((name, mode) for name in names if name not in on_gpu for mode in ROWS[name].modes)
    for mode in "infer", "train":
        race.prepare(on_gpu, mode, only)
        yield from ((name, mode) for name in on_gpu)


def _alone(fn: Callable[[], Any]) -> Any:
    with contextlib.closing(Race()) as race:
        return race.submit(OURS, fn).result()


if __name__ == "__main__":
    main()
