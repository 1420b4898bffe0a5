"""Run the benchmarks, and gather the latest figures of every case in one table and one chart."""

import argparse
import json
import re
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from benchmarks import results
from benchmarks.setting import empty_caches

SECTIONS = [
    "models",
    "regressions",
    "held_out_models",
    "censored",
    "survival",
    "jax_models",
    "kernels",
    "loops",
    "held_out_loops",
    "torch_functions",
    "features",
    "checking",
    "scaling",
]
OUTPUT = Path("build/benchmarks")


def stored(section):
    path = OUTPUT / f"{section}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def measure(section, pattern):
    with empty_caches():
        module, cases = import_module(f"benchmarks.{section}"), stored(section)
        module.warm_up()
        for name in filter(re.compile(pattern).search, module.CASES):
            cases[name] = module.measure(name)
            print(*map(results.table_row, cases[name]), sep="\n", flush=True)
            (OUTPUT / f"{section}.json").write_text(json.dumps({k: cases[k] for k in module.CASES if k in cases}))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="by default, all of them")
    parser.add_argument("--only", default="", metavar="REGEX", help="run just the cases whose names match")
    options = parser.parse_args()
    OUTPUT.mkdir(parents=True, exist_ok=True)
    for section in options.sections or SECTIONS:
        process = get_context("fork").Process(target=measure, args=(section, options.only))
        process.start()
        process.join()
        if process.exitcode:
            parser.exit(1, f"The section {section} failed.\n")
    if rows := [row for section in SECTIONS for case in stored(section).values() for row in case]:
        (OUTPUT / "table.md").write_text(results.table(rows))
        results.draw_chart(rows, OUTPUT / "chart.png")
        print(f"The table and the chart are in {OUTPUT}.")


main()
