"""Compares `parcomp.jax.parallelize` with `jax.jit` on 4 devices, for each program of the tables
in tests/jax, under the searched plan and under random ones. Run it from the repository's root:

    python -m benchmarks.jax_programs [--seeds N] [NAME ...]
"""

import argparse
import sys
import time

from tests.jax import library_programs, programs
from tests.jax.agreement import check

PROGRAMS = programs.PROGRAMS | library_programs.PROGRAMS


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all programs")
    parser.add_argument("--seeds", type=int, default=2, help="how many random plans for each")
    args = parser.parse_args()
    if unknown := set(args.names) - set(PROGRAMS):
        parser.error(f"there is no program {min(unknown)}; choose from {', '.join(PROGRAMS)}")
    names, failures = args.names or list(PROGRAMS), 0
    for name in names:
        start, outcome = time.process_time(), "agrees"
        try:
            check(PROGRAMS[name], [None, *range(args.seeds)])
        except Exception as error:
            outcome = f"FAILS with {type(error).__name__}: {' '.join(str(error).split())[:400]}"
            failures += 1
        print(f"{name:36} {time.process_time() - start:5.1f} s  {outcome}", flush=True)
    print(f"{len(names) - failures} of {len(names)} programs agree with jax.jit")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
