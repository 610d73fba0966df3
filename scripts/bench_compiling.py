"""Time whole commands: with an empty cache of programs, and then with a new formula or budget.

Each command runs in a process of its own. With `--beside`, another checkout takes turns with this
one, and with `--python` so does this checkout in another environment.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

FORMULA = "!{agent}_matched_coin_collected U {agent}_mismatched_coin_collected"
CASES = {
    "empty cache": [],
    "new formula": ["--formula", FORMULA],
    "new steps": ["--steps", "390000"],
}


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    compiled: float  # programs that were added to the cache
    satisfaction: float  # of the worse agent


def timed(python: str, checkout: Path, folder: Path, arguments: list[str]) -> Timing:
    def programs() -> int:
        return len(list(folder.glob("cache/*/*-cache")))

    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    variables = {name: x for name, x in os.environ.items() if "_CACHE_" not in name}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    variables |= {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": str(folder / "cache")}
    command = [python, "-m", "jaxmarl_ltl", "run", "coins", "--json", *arguments]
    before = time.perf_counter(), cpu_seconds(), programs()
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=True)
    after = time.perf_counter(), cpu_seconds(), programs()
    satisfaction = json.loads(done.stdout)["seeds"][0]["satisfaction"]
    spent = (end - start for start, end in zip(before, after, strict=True))
    return Timing._make([*spent, min(satisfaction)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="another checkout, such as the last release")
    parser.add_argument("--python", help="another environment's Python, such as the newest JAX's")
    parser.add_argument("--repeats", type=int, default=3)
    options, here = parser.parse_args(), Path(__file__).resolve().parents[1]
    setups = {"this": (sys.executable, here)}
    if options.beside:
        setups["beside"] = sys.executable, options.beside.resolve()
    if options.python:
        setups["python"] = str(Path(options.python).absolute()), here

    timings = defaultdict(list)
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as root:
            for case, arguments in CASES.items():
                for name, setup in setups.items():
                    (folder := Path(root, name)).mkdir(exist_ok=True)
                    timings[case, name].append(timed(*setup, folder, arguments))
    print(f"{'':20}" + "".join(f"{title:>14}" for title in Timing._fields))
    for (case, name), own in timings.items():
        medians = map(statistics.median, zip(*own, strict=True))
        print(f"{case:13}{name:7}" + "".join(f"{x:14.4g}" for x in medians))


if __name__ == "__main__":
    main()
