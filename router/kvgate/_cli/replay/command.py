"""The flags of `kvgate replay`, and the runs that they ask for."""

import argparse
import json
import secrets
import time

from kvgate._cli.replay.comparison import compare, show_comparison
from kvgate._cli.replay.flag_types import number, ratio
from kvgate._cli.replay.report import TIME_UNITS, show
from kvgate._cli.replay.tasks import add_task_arguments, task_config
from kvgate._config.flags import add_settings, given_settings, load_settings
from kvgate._control.gateway_config import scheduler_config
from kvgate._core import choices, replay_defaults, replay_fleet, replay_http, replay_virtual, sim_defaults
from kvgate._core_types.simulation import HttpEndpoint, ReplayConfig, Report
from kvgate._support.errors import UserError
from kvgate._support.process import raise_file_limit
from kvgate._support.values import normalize_url

#: How many seeds gateways are compared on, unless the seeds are given.
_COMPARISON_SEEDS = 3
#: An engine's first requests are slow. These short ones go through each gateway first, uncounted.
_WARM_UP: ReplayConfig = {
    "workload": "tasks",
    "tasks": [{"count": 8, "input_scale": 0.02, "output_scale": 0.25, "drawn": {"turns": (1, 1)}}],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workloads, defaults = choices()["workloads"], replay_defaults()
    traffic = parser.add_argument_group("traffic")
    source = traffic.add_mutually_exclusive_group()
    source.add_argument(
        "--workload",
        choices=workloads,
        metavar="NAME",
        help=f"{', '.join(workloads)} (default: {defaults['workload']})",
    )
    source.add_argument(
        "--trace", metavar="FILE", help="recorded requests, as CSV or JSONL, or kvgate's access log"
    )
    source.add_argument("--sessions", metavar="FOLDER", help="recorded agent sessions, a JSON file for each")
    traffic.add_argument(
        "--rate", type=number, metavar="N", help="Poisson arrivals a second; for batch, its size"
    )
    traffic.add_argument("--duration", type=number, metavar="SECONDS", help="the first third is not counted")
    traffic.add_argument(
        "--seed",
        type=int,
        nargs="+",
        metavar="N",
        help=f"one run for each (default: {defaults['seed']}; {_COMPARISON_SEEDS} seeds with several URLs)",
    )
    traffic.add_argument("--no-stream", dest="stream", action="store_false", help="ask for whole replies")
    traffic.add_argument(
        "--patience",
        type=number,
        metavar="SECONDS",
        help="a client hangs up if its whole reply has not come by then (default: it waits)",
    )
    traffic.add_argument(
        "--input-scale", type=number, metavar="X", help="multiplies the prompt lengths of a trace or of tasks"
    )
    traffic.add_argument(
        "--output-scale",
        type=number,
        metavar="X",
        help="multiplies the output lengths of a trace or of tasks",
    )
    traffic.add_argument(
        "--time-unit", choices=TIME_UNITS, help="the unit of a trace's times, if the file does not settle it"
    )
    traffic.add_argument(
        "--block-size",
        type=int,
        metavar="TOKENS",
        help="what each of a trace's hash ids stands for, if the file does not settle it",
    )
    traffic.add_argument(
        "--logged-token-gap",
        type=number,
        metavar="SECONDS",
        help="the usual time between tokens, for an access log whose streams have no output length",
    )
    add_task_arguments(parser)

    virtual = parser.add_argument_group("simulated replicas, on a virtual clock")
    virtual.add_argument(
        "--engine",
        choices=choices()["sim_engines"],
        help="the engine whose scheduler they imitate (default: vllm)",
    )
    hardware = choices()["sim_hardware"]
    virtual.add_argument(
        "--hardware",
        choices=hardware,
        metavar="NAME",
        help=f"their speed and KV cache: {', '.join(hardware)}",
    )
    virtual.add_argument(
        "--replica-kv-tokens",
        type=int,
        nargs="+",
        metavar="N",
        help="one replica for each KV cache size given",
    )
    virtual.add_argument(
        "--split",
        type=ratio,
        metavar="P:D",
        help="P replicas that only prefill and D that only decode, in place of whole ones",
    )
    virtual.add_argument(
        "--transfer-us",
        type=number,
        metavar="N",
        help=f"microseconds to send one token's KV (default: {sim_defaults()['transfer_us']:g})",
    )
    virtual.add_argument(
        "--speeds", type=number, nargs="+", metavar="X", help="one for each replica; 2 is twice as fast"
    )
    add_settings(
        virtual, ["config", "policy", "admission", "ttft_target", "token_gap_target", "keep_sessions"]
    )

    real = parser.add_argument_group("any gateway, over HTTP in real time")
    real.add_argument(
        "--url", action="append", help="where to send the requests; repeat it to compare gateways"
    )
    real.add_argument("--model", metavar="NAME", help="(default: the first in /v1/models)")
    real.add_argument(
        "--api-key",
        dest="keys",
        action="append",
        metavar="KEY",
        help="one for every URL, or one for each in their order",
    )
    real.add_argument(
        "--replica-urls",
        nargs="+",
        default=[],
        metavar="URL",
        help="read cache hits and preemptions from the metrics of these replicas",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        replay, urls = _replay_config(args), [normalize_url(url) for url in args.url or []]
        first_seed = replay_defaults()["seed"]
        seeds = args.seed or range(first_seed, first_seed + (_COMPARISON_SEEDS if len(urls) > 1 else 1))
        if len(urls) > 1 or len(seeds) > 1:
            _run_several(args, replay, urls, list(seeds))
        else:
            _run_one(args, replay | {"seed": seeds[0]}, urls[0] if urls else None)
    except ValueError as error:
        raise UserError(str(error)) from None
    return 0


def _run_one(args: argparse.Namespace, replay: ReplayConfig, url: str | None) -> None:
    started = time.monotonic()
    # Tasks get new text each time, since what an earlier run left in the caches would change their figures.
    salt = secrets.randbits(63) if "tasks" in replay else 0
    report = _over_http(args, replay, url, salt) if url else _on_virtual_clock(args, replay)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        show(report, url, time.monotonic() - started)


def _run_several(args: argparse.Namespace, replay: ReplayConfig, urls: list[str], seeds: list[int]) -> None:
    def play(url: str | None, seed: int) -> Report:
        if url is None:
            return _on_virtual_clock(args, replay | {"seed": seed})
        # With new text, a run finds nothing that an earlier one left in the replicas' caches.
        return _over_http(args, replay | {"seed": seed}, url, text_salt=secrets.randbits(63))

    # A wrong seed or URL should fail now, not after the runs before it.
    for seed in seeds:
        replay_fleet(replay | {"seed": seed})
    for url in urls:
        _over_http(args, _WARM_UP, url, text_salt=secrets.randbits(63))
    comparison = compare(urls or [None], seeds, play)
    if args.json:
        print(json.dumps(comparison, indent=2))
    else:
        show_comparison(comparison)


def _replay_config(args: argparse.Namespace) -> ReplayConfig:
    replay: ReplayConfig = {
        "trace": args.trace,
        "time_unit": args.time_unit,
        "block_size": args.block_size,
        "logged_token_gap": args.logged_token_gap,
        "stream": args.stream,
        "patience": args.patience,
        "engine": args.engine,
        "hardware": args.hardware,
    }
    if (tasks := task_config(args)) is not None:
        return replay | {"workload": "tasks", "tasks": [tasks]}
    if args.trace is not None:
        replay["workload"] = "mooncake"
    elif args.workload is not None:
        replay["workload"] = args.workload
    for name in ("rate", "duration", "input_scale", "output_scale"):
        if getattr(args, name) is not None:
            replay[name] = getattr(args, name)
    return replay


def _on_virtual_clock(args: argparse.Namespace, replay: ReplayConfig) -> Report:
    if args.model or args.keys or args.replica_urls:
        raise UserError("--model, --api-key and --replica-urls need --url")
    if args.transfer_us is not None and not args.split:
        raise UserError("--transfer-us needs --split")
    if args.split and args.replica_kv_tokens and len(args.replica_kv_tokens) not in (1, sum(args.split)):
        raise UserError(
            f"give --replica-kv-tokens one size, or {sum(args.split)} with the prefill replicas' first"
        )
    if args.replica_kv_tokens:
        template = replay_fleet(replay)[0]
        replay["fleet"] = [template | {"kv_tokens": tokens} for tokens in args.replica_kv_tokens]
        # The template has the hardware's speeds. Its KV cache must not replace the sizes given.
        replay["hardware"] = None
    scheduler = scheduler_config(load_settings(given_settings(args)))
    return replay_virtual(
        replay | {"speeds": args.speeds, "split": args.split, "transfer_us": args.transfer_us}, scheduler
    )


def _key_of(args: argparse.Namespace, url: str) -> str | None:
    urls = [normalize_url(each) for each in args.url]
    keys: list[str] = args.keys or [""]
    if len(keys) not in (1, len(urls)):
        raise UserError("give --api-key once, or once for each --url; an empty key sends none")
    key, *others = {keys[position % len(keys)] for position, each in enumerate(urls) if each == url}
    if others:
        raise UserError(f"--url {url} is given twice, with different keys; replay once for each key")
    return key or None


def _over_http(args: argparse.Namespace, replay: ReplayConfig, url: str, text_salt: int) -> Report:
    for_replicas = (
        args.engine,
        args.hardware,
        args.replica_kv_tokens,
        args.speeds,
        args.split,
        args.transfer_us,
    )
    if given_settings(args) or any(for_replicas):
        raise UserError(
            "with --url, the gateway and its replicas keep their own settings; drop the flags for them"
        )
    endpoint: HttpEndpoint = {
        "url": url,
        "text_salt": text_salt,
        "model": args.model,
        "api_key": _key_of(args, url),
        "replica_urls": [normalize_url(replica) for replica in args.replica_urls],
    }
    raise_file_limit()
    return replay_http(replay, endpoint)
