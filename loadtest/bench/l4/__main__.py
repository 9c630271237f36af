"""Runs the L4 benchmark: direct, through a plain proxy and through kvgate, then on more replicas."""

import argparse
import math
import signal
import sys
from pathlib import Path

from loadtest.bench.l4 import cpu, report
from loadtest.bench.l4.benchmark import Benchmark
from loadtest.bench.l4.results import PROXY
from loadtest.scenario.endpoint import EndpointError
from loadtest.scenario.l4_workload import PUBLISHED_SECONDS, PUBLISHED_USERS

_REPLICAS = 8


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.bench.l4", description=__doc__)
    add = parser.add_argument
    add(
        "--seconds",
        type=_positive,
        default=PUBLISHED_SECONDS,
        help="the length of each run (default: %(default)s)",
    )
    add(
        "--users",
        type=_positive,
        default=PUBLISHED_USERS,
        help="users for each replica (default: %(default)s)",
    )
    add("--out", type=Path, default=Path("results/l4"), help="the folder to write to (default: %(default)s)")
    add = parser.add_argument_group("simulated replicas").add_argument
    add("--replicas", type=_positive, help=f"the largest fleet (default: {_REPLICAS})")
    add("--slowdown", type=_positive, help="slows the scaling runs' replicas (default: replicas / cores)")
    add = parser.add_argument_group("your own replicas").add_argument
    add("--urls", nargs="+", metavar="URL", help="their addresses")
    add("--model", default="", help="the model to ask for (default: the first that is listed)")
    args = parser.parse_args()
    if args.urls and (args.replicas or args.slowdown):
        parser.error("--replicas and --slowdown are for simulated replicas, and cannot go with --urls")
    if args.model and not args.urls:
        parser.error("--model needs --urls")
    return args


def main() -> int:
    args = _arguments()
    # SIGTERM then raises KeyboardInterrupt, which stops the servers on its way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    benchmark = Benchmark(args.users, args.seconds)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        if args.urls:
            results = benchmark.on_given(args.urls, args.model)
        else:
            replicas = args.replicas or _REPLICAS
            # The load of one L4 takes well under a core to generate, relay and simulate.
            slowdown = args.slowdown or math.ceil(replicas / len(cpu.cores()))
            results = benchmark.on_simulated(replicas, slowdown)
        print(report.write(results, args.out))
    except (EndpointError, RuntimeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(f"The report is {args.out / 'l4.html'}", file=sys.stderr)
    # Failures through the plain proxy are one of the benchmark's results, so they do not fail it.
    if any(run.failed for run in results.runs if run.path != PROXY):
        print("error: a run had failed requests, or finished none", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
