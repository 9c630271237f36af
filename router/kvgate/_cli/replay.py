"""`kvgate replay`."""

import argparse
import json
import math
import time

from kvgate._config.flags import add_settings, given_settings, load_settings
from kvgate._control.gateway_config import scheduler_config
from kvgate._core import replay_fleet, replay_http, replay_virtual
from kvgate._core_types.simulation import HttpEndpoint, ReplayConfig, Report
from kvgate._support.errors import UserError
from kvgate._support.process import raise_file_limit
from kvgate._support.simulation import summary_table
from kvgate._support.tables import console
from kvgate._support.values import normalize_url

WORKLOADS = [
    *("documents", "agents", "pools", "tenants", "batch", "embeddings", "unique", "slots", "lora"),
    *("reasoning", "reasoning-short", "long-agents"),
]
#: Beyond this many seconds, the load generator is part of what was measured.
_LAG_LIMIT = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    traffic = parser.add_argument_group("traffic")
    source = traffic.add_mutually_exclusive_group()
    source.add_argument(
        "--workload", choices=WORKLOADS, metavar="NAME", help=f"{', '.join(WORKLOADS)} (default: the first)"
    )
    source.add_argument("--trace", metavar="FILE", help="a Mooncake JSONL trace")
    traffic.add_argument(
        "--rate", type=_number, metavar="N", help="Poisson arrivals a second; for batch, its size"
    )
    traffic.add_argument("--duration", type=_number, metavar="SECONDS", help="the first third is not counted")
    traffic.add_argument("--seed", type=int, metavar="N", help="(default: 0)")
    traffic.add_argument("--no-stream", dest="stream", action="store_false", help="ask for whole replies")
    traffic.add_argument(
        "--input-scale", type=_number, metavar="X", help="multiplies a trace's prompt lengths"
    )
    traffic.add_argument(
        "--output-scale", type=_number, metavar="X", help="multiplies a trace's output lengths"
    )

    virtual = parser.add_argument_group("simulated replicas, on a virtual clock")
    virtual.add_argument(
        "--engine", choices=["vllm", "sglang"], help="whose scheduler they have (default: vllm)"
    )
    virtual.add_argument(
        "--replica-kv-tokens", type=int, nargs="+", metavar="N", help="a replica for each pool size"
    )
    virtual.add_argument(
        "--speeds", type=_number, nargs="+", metavar="X", help="one for each replica; 2 is twice as fast"
    )
    add_settings(virtual, ["config", "policy", "admission", "ttft_target"])

    real = parser.add_argument_group("any gateway, over HTTP in real time")
    real.add_argument("--url", help="where to send the requests")
    real.add_argument("--model", metavar="NAME", help="(default: the first in /v1/models)")
    real.add_argument("--api-key", dest="key", metavar="KEY")
    real.add_argument(
        "--replica-urls", nargs="+", default=[], metavar="URL", help="read hits and preemptions here"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    replay = _replay_config(args)
    started = time.monotonic()
    try:
        report = _over_http(args, replay) if args.url else _on_virtual_clock(args, replay)
    except ValueError as error:
        raise UserError(str(error)) from None
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, args.url, time.monotonic() - started)
    return 0


def _replay_config(args: argparse.Namespace) -> ReplayConfig:
    replay: ReplayConfig = {
        "trace": args.trace,
        "rate": args.rate,
        "duration": args.duration,
        "stream": args.stream,
        "engine": args.engine,
    }
    if args.trace is not None:
        replay["workload"] = "mooncake"
    elif args.workload is not None:
        replay["workload"] = args.workload
    for name in ("seed", "input_scale", "output_scale"):
        if getattr(args, name) is not None:
            replay[name] = getattr(args, name)
    return replay


def _number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


_number.__name__ = "number"


def _on_virtual_clock(args: argparse.Namespace, replay: ReplayConfig) -> Report:
    if args.model or args.key or args.replica_urls:
        raise UserError("--model, --api-key and --replica-urls need --url")
    if args.replica_kv_tokens:
        usual = replay_fleet(replay)[0]
        replay["fleet"] = [usual | {"kv_tokens": tokens} for tokens in args.replica_kv_tokens]
    scheduler = scheduler_config(load_settings(given_settings(args)))
    return replay_virtual(replay | {"speeds": args.speeds}, scheduler)


def _over_http(args: argparse.Namespace, replay: ReplayConfig) -> Report:
    if given_settings(args) or args.engine or args.replica_kv_tokens or args.speeds:
        raise UserError(
            "with --url, the gateway and its replicas keep their own settings; drop the flags for them"
        )
    endpoint: HttpEndpoint = {
        "url": normalize_url(args.url),
        "model": args.model,
        "api_key": args.key,
        "replica_urls": [normalize_url(url) for url in args.replica_urls],
    }
    raise_file_limit()
    return replay_http(replay, endpoint)


def _show(report: Report, url: str | None, took: float) -> None:
    out, overall = console(), report["overall"]
    where = f"sent to {url}" if url else f"on simulated replicas, replayed in {took:.1f} s"
    out.print(f"{report['workload']}, seed {report['seed']}: {report['elapsed']:,.0f} s {where}\n")
    rows = {"all": overall}
    for bucket in report["by_prompt_size"]:
        if bucket["sent"]:
            rows[f"prompt < {bucket['below']:,}" if bucket["below"] else f"prompt {bucket['from']:,}+"] = (
                bucket
            )
    if len(report["by_tenant"]) > 1:
        rows |= {f"tenant {name}": summary for name, summary in report["by_tenant"].items()}
    out.print(summary_table("Requests", rows))
    out.print(f"\n{overall['completed']:,} completed; {overall['output_tokens_per_s']:,.0f} output tokens/s.")
    for cause, failed in report["failures"].items():
        out.print(f"{failed:,} failed: {cause}.")
    out.print("On time: a first token (TTFT) within 1 s, then at most 60 ms a token (gap).")
    if report["send_lag"] and report["send_lag"]["p99"] > _LAG_LIMIT:
        out.print(
            f"The load generator fell behind: 1% of requests left {report['send_lag']['p99']:.2f} s late."
        )
