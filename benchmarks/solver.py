"""`parcomp solve` on the instances of the ASPLOS 2025 contest, against the best public costs.

    python benchmarks/solver.py FOLDER [--peers] [--only ABV] [--update docs/benchmarks.md]

FOLDER holds `asplos-2025-iopddl-X.json[.gz]` from github.com/google/iopddl. A `best-known.csv`
there (columns `instance` and `best_known_cost`) gives the ratios. Every plan is costed again from
the file, by FOLDER/score.py if there is one. The peers need parcomp[benchmarks,toulbar2].
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from parcomp.support.files import read_text, write_text

SECONDS = dict.fromkeys("ABCPQV", 10) | {"R": 120}
DEFAULT_SECONDS = 45
PEERS = ("HiGHS", "toulbar2")
PEER_GRACE = 15  # Seconds past the limit after which a peer is stopped.


@dataclass(frozen=True)
class Run:
    answer: dict | None
    seconds: float
    megabytes: float


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", help="the letters of the instances to run")
    parser.add_argument("--time-limit", type=float, help="one limit for all instances")
    parser.add_argument(
        "--peers", action="store_true", help="give HiGHS and toulbar2 the same time"
    )
    parser.add_argument("--peer-gigabytes", type=float, default=8, help="each peer's memory cap")
    parser.add_argument(
        "--update", type=Path, metavar="PAGE", help="replace the table in this page"
    )
    args = parser.parse_args()

    paths = {
        path.name.split(".")[0][-1]: path for path in sorted(args.folder.glob("*iopddl-?.json*"))
    }
    paths = {name: path for name, path in paths.items() if name in (args.only or name)}
    if not paths:
        parser.error(
            f"{args.folder} has no such instances; fetch them from github.com/google/iopddl"
        )
    best_known = read_best_known(args.folder)
    peers = PEERS if args.peers else ()
    heads = ["Instance", "Limit s", "Cost", "Cost / best known", "Gap", "Time s", "Peak MB", *peers]
    lines = []

    def emit(*cells: object) -> None:
        lines.append("| " + " | ".join(map(str, cells)) + " |")
        print(lines[-1], flush=True)

    emit(*heads)
    emit(*["---"] * len(heads))
    ratios = []
    for name, path in paths.items():
        limit = args.time_limit or SECONDS.get(name, DEFAULT_SECONDS)
        command = [Path(sys.executable).with_name("parcomp"), "solve", path, "--json"]
        ours = measure([*command, "--time-limit", str(limit)], limit + PEER_GRACE)
        if (
            ours.answer is None
            or checked_cost(path, ours.answer["solution"]) != ours.answer["cost"]
        ):
            sys.exit(f"{path}: parcomp gave no plan, or one that fails the check")
        cost, best = ours.answer["cost"], best_known.get(name)
        if best:
            ratios.append(cost / best)
        emit(
            name,
            f"{limit:g}",
            f"{cost:,}",
            f"{cost / best:.7f}" if best else "",
            describe_gap(ours.answer, cost),
            f"{ours.seconds:.1f}",
            f"{ours.megabytes:.0f}",
            *(peer_cell(peer, path, limit, args.peer_gigabytes, best or cost) for peer in peers),
        )
    if ratios:
        mean = f"{statistics.geometric_mean(ratios):.4f}"
        emit("Geometric mean", "", "", mean, *[""] * (len(heads) - 4))
    if args.update:
        replace_table(args.update, lines)
    return 0


def read_best_known(folder: Path) -> dict[str, int]:
    if not (path := folder / "best-known.csv").exists():
        return {}
    rows = csv.DictReader(read_text(path).splitlines())
    return {row["instance"]: int(row["best_known_cost"]) for row in rows}


def measure(command: list, seconds: float, gigabytes: float | None = None) -> Run:
    """Runs a command whose last line is JSON, stopping it after that many seconds."""

    def cap_memory() -> None:
        if gigabytes:
            resource.setrlimit(resource.RLIMIT_AS, (int(gigabytes * 2**30),) * 2)

    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=cap_memory) as process:
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        output = process.stdout.read()
        timer.cancel()
        timer.join()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except ChildProcessError:
            return Run(None, seconds, 0)
    answer = None if status else json.loads(output.splitlines()[-1])
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Run(answer, time.monotonic() - started, usage.ru_maxrss / unit)


def checked_cost(path: Path, plan: list[int]) -> int | None:
    """None if the plan does not fit. In a process of its own, to keep this one small."""
    script = path.with_name("score.py")
    command = (
        [script] if script.exists() else [Path(__file__).with_name("solver_peers.py"), "score"]
    )
    with tempfile.TemporaryDirectory() as folder:
        write_text(solution := Path(folder, "plan.json"), json.dumps(plan))
        result = subprocess.run([sys.executable, *command, path, solution], stdout=subprocess.PIPE)
    score = json.loads(result.stdout)
    return score["cost"] if score["feasible"] else None


def describe_gap(answer: dict, cost: int) -> str:
    return "optimal" if answer["optimal"] else f"{1 - answer['lower_bound'] / cost:.3%}"


def peer_cell(peer: str, path: Path, limit: float, gigabytes: float, best: int) -> str:
    script = Path(__file__).with_name("solver_peers.py")
    run = measure([sys.executable, script, peer, path, str(limit)], limit + PEER_GRACE, gigabytes)
    outcome = "no plan"
    if run.answer and run.answer["solution"] is not None:
        cost = checked_cost(path, run.answer["solution"])
        outcome = f"{cost / best:.4g}, {describe_gap(run.answer, cost)}" if cost else "does not fit"
    return f"{outcome} ({run.seconds:.0f} s, {run.megabytes:.0f} MB)"


def replace_table(page: Path, lines: list[str]) -> None:
    table = re.compile(r"^\| Instance \| Limit s .*\n(\|.*\n)*", re.MULTILINE)
    text, found = table.subn("\n".join(lines) + "\n", read_text(page), count=1)
    if not found:
        sys.exit(f"{page} has no table that starts with '| Instance | Limit s '")
    write_text(page, text)


if __name__ == "__main__":
    sys.exit(main())
