"""`kvgate sim`."""

import argparse
import contextlib
import os
import signal
import socket
import threading
from typing import cast

from kvgate._core import SimServer, sim_defaults
from kvgate._core_types.simulation import SimConfig
from kvgate._support.errors import UserError
from kvgate._support.process import address, raise_file_limit

_DIED = signal.SIGUSR1
_OPTIONS: dict[str, tuple[type, str]] = {
    "engine": (str, "whose routes and scheduler it has: vllm or sglang"),
    "model": (str, "the model's name"),
    "kv_tokens": (int, "the KV pool of each rank"),
    "block_size": (int, "tokens in a block"),
    "max_model_len": (int, "the context limit; a smaller pool lowers it"),
    "max_running": (int, "sequences that run at once"),
    "max_queued": (int, "requests beyond which it answers 503"),
    "ranks": (int, "data-parallel ranks"),
    "prefill_chunk": (int, "the token budget of a step"),
    "step_ms": (float, "the fixed time of a step"),
    "prefill_us": (float, "a step's time for each token that it prefills"),
    "context_us": (float, "a step's time for each context token of a decoding sequence"),
    "sequence_us": (float, "a step's time for each decoding sequence"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A reply runs to its output limit, unless the prompt ends in [out:N], which stops it at N tokens."
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="the port to listen on (default: %(default)s)")
    defaults = dict(sim_defaults())
    for name, (kind, text) in _OPTIONS.items():
        default = defaults[name]
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=kind,
            default=default,
            metavar="NAME" if kind is str else "N",
            help=text if default is None else f"{text} (default: {default})",
        )
    parser.add_argument(
        "--fault",
        choices=("weights", "graphs", "prefill", "batch"),
        help="run out of GPU memory and die: at start-up, in a prefill of over 1,024 tokens, or in a batch "
        "of over 4 sequences",
    )


def run(args: argparse.Namespace) -> int:
    config = {name: getattr(args, name) for name in (*_OPTIONS, "fault")}
    for name, value in config.items():
        if not isinstance(value, str | None) and not 0 <= value < 2**32:
            raise UserError(f"--{name.replace('_', '-')} must be from 0 to {2**32 - 1}, got {value}")
    raise_file_limit()
    # Blocked before the server's thread exists, so that only `sigwait` sees them.
    stops = {signal.SIGINT, signal.SIGTERM, _DIED}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        server = SimServer(cast(SimConfig, config), args.host, args.port)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {args.host}:{args.port}: {error}") from None
    except ValueError as error:
        raise UserError(str(error)) from None
    print(f"Simulated {args.engine} replica of {args.model} on {address(args.host, server.port)}", flush=True)
    if args.fault:
        threading.Thread(target=_await_death, args=(args.host, server.port), daemon=True).start()
    stop = signal.sigwait(stops)
    server.close()
    return int(stop == _DIED)


def _await_death(host: str, port: int) -> None:
    """The replica cuts an idle connection only when it dies."""
    with contextlib.suppress(OSError), socket.create_connection((host, port)) as connection:
        connection.recv(1)
    os.kill(os.getpid(), _DIED)
