"""`parcomp solve`: the solver alone, on an instance in the IOPDDL format."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from parcomp.errors import ParcompError
from parcomp.solver import FORBIDDEN, Infeasible, Interrupted, Solution, solve
from parcomp.solver.iopddl import read_problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("instance", help="an IOPDDL instance, as .json or .json.gz; - for stdin")
    parser.add_argument(
        "--time-limit",
        type=_from_zero,
        metavar="S",
        help="seconds for the whole process, reading included",
    )
    parser.add_argument(
        "--gap",
        type=_from_zero,
        default=0.0,
        metavar="G",
        help="stop once the plan is proven within this share of the optimum, such as 0.01",
    )
    parser.add_argument(
        "--work",
        type=_from_zero,
        metavar="W",
        help="a reproducible limit, in units of about a nanosecond (3e9 if no limit is given)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the search (default 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    started = time.monotonic() - _start_up_seconds()
    problem = read_problem(args.instance)
    seconds = None
    if args.time_limit is not None:
        # The reserve is for the last slice of the search, printing, and leaving Python.
        reserve = min(0.1 + 0.02 * args.time_limit, 0.7) + 2e-6 * len(problem)
        seconds = max(0.0, started + args.time_limit - reserve - time.monotonic())
    progress = _progress_line(started) if sys.stderr.isatty() else None
    try:
        solution = solve(
            problem,
            time_limit=seconds,
            gap=args.gap,
            seed=args.seed,
            work=None if args.work is None else int(args.work),
            progress=progress,
        )
    except Interrupted as interrupt:
        solution = interrupt.solution
    except Infeasible as error:
        raise ParcompError(error.message, args.instance) from None
    finally:
        if progress:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    elapsed = time.monotonic() - started
    if solution.cost >= FORBIDDEN:
        found = "there is no" if solution.lower_bound >= FORBIDDEN else "the search found no"
        print(f"warning: {found} plan below 10**18, the cost of a forbidden entry", file=sys.stderr)
    if args.json:
        report = {
            "solution": solution.choices.tolist(),
            "cost": solution.cost,
            "lower_bound": solution.lower_bound,
            "optimal": solution.optimal,
            "peak_memory": solution.peak,
            "seconds": round(elapsed, 3),
        }
        print(json.dumps(report))
    else:
        limit = "" if problem.usage_limit is None else f" of {problem.usage_limit:,}"
        print(f"{_standing(solution)}, peak memory {solution.peak:,}{limit}, {elapsed:.2f} s")
        print(solution.choices.tolist())  # Last and alone, as the contest's checker wants it.
    return 0


def _standing(solution: Solution) -> str:
    if solution.optimal:
        return f"cost {solution.cost:,} (optimal)"
    gap = math.ceil(solution.gap * 1e5) / 1e5
    return f"cost {solution.cost:,}, lower bound {solution.lower_bound:,} (gap {gap:.3%})"


def _progress_line(started: float) -> Callable[[Solution], None]:
    def show(solution: Solution) -> None:
        line = f"{time.monotonic() - started:.1f} s: {_standing(solution)}; Ctrl-C stops here"
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        print(f"\r{line[: width - 1]}\x1b[K", end="", file=sys.stderr, flush=True)

    return show


def _start_up_seconds() -> float:
    """How long Python and the imports took, which counts against the time limit."""
    busy = time.process_time()
    if busy > 3:  # The process merely hosts the command, as a test runner does.
        return 0
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):  # Only Linux tells.
        return busy
    # A shell that runs its last command in its own process hands down its age.
    return max(0, min(age, 4 * busy))


def _from_zero(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not valid; use a number that is 0 or more")
