"""Long runs of the fuzzers. Ctrl-C gives the tally so far. Exits with 1 if any case failed."""

import argparse
import gc
import resource
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from fuzz import differential
from fuzz.programs import FOLLOW_A_RECIPE, SEARCHED, Case, random_case
from fuzz.shrink import shrink

KEPT_OF_A_KIND = 10
FULL_COLLECTION_EVERY = 4000
MEMORY_CAP = 4 << 30


def _programs(args, coverage):
    check = partial(differential.check, engine=args.engine)
    for seed in range(args.first, args.first + args.count):
        case = random_case(seed, args.searched, args.recipes)
        outcome = check(case, coverage=coverage)
        yield f"program-{seed}.mlir", outcome, lambda c=case: shrink(c, check).text().encode()


def _readers(args, coverage):
    from fuzz import readers

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    names = args.reader or list(readers.READERS)
    for seed in range(args.first, args.first + args.count):
        name = readers.random_reader(names, seed)
        data = readers.random_file(name, seed)
        outcome = readers.check(name, data)
        if not outcome.failed:
            coverage[f"{name}, {outcome.kind}"] += 1
        yield f"{name}-{seed}", outcome, lambda data=data: data


def _replay(args, coverage):
    for path in args.files:
        case = Case.read(path.read_text(), str(path))
        yield path.name, differential.check(case, args.engine, coverage), None


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    commands = parser.add_subparsers(required=True)
    programs = commands.add_parser("programs", help="random programs, against one device")
    programs.add_argument(
        "--searched", type=float, default=SEARCHED, help="share of searched plans"
    )
    programs.add_argument(
        "--recipes", type=float, default=FOLLOW_A_RECIPE, help="share of plans from a recipe"
    )
    readers = commands.add_parser("readers", help="mutated files, through each reader")
    readers.add_argument("--reader", action="append", help="only this one; repeatable")
    replay = commands.add_parser("replay", help="programs that an earlier run saved")
    replay.add_argument("files", type=Path, nargs="+")
    for command, cases in ((programs, _programs), (readers, _readers), (replay, _replay)):
        command.set_defaults(cases=cases)
    for command in (programs, readers):
        command.add_argument("--count", type=int, default=20_000)
        command.add_argument("--first", type=int, default=0, help="the first seed")
        command.add_argument("--out", type=Path, default=Path("build/fuzz"), help="for failures")
    for command in (programs, replay):
        command.add_argument("--engine", choices=["simulator", "xla", "torch"], default="simulator")
    return parser.parse_args()


def _run(args, tally, coverage):
    for name, outcome, saved in args.cases(args, coverage):
        tally[outcome.kind] += 1
        if outcome.failed:
            print(f"{name}: {outcome.kind}", flush=True)
        if outcome.failed and (not saved or tally[outcome.kind] <= KEPT_OF_A_KIND):
            print(outcome.detail, flush=True)
            if saved:
                args.out.mkdir(parents=True, exist_ok=True)
                (args.out / name).write_bytes(saved())
        # A case's garbage is cheapest to find at once. A full collection walks all caches.
        gc.collect(1 if tally.total() % FULL_COLLECTION_EVERY else 2)
        if tally.total() % 1000 == 0:
            print(f"{tally.total():,} cases, {time.process_time():.0f} CPU s", file=sys.stderr)


def main():
    args, tally, coverage = _arguments(), Counter(), Counter()
    gc.disable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _run(args, tally, coverage)
    for kind, cases in tally.most_common():
        print(f"{cases:7,} {kind}")
    print(f"In {time.process_time():.0f} CPU s. Those that passed cover:")
    for what, cases in sorted(coverage.items()):
        print(f"{cases:7,} {what}")
    return any(differential.Outcome(kind).failed for kind in tally)


if __name__ == "__main__":
    sys.exit(main())
