"""Real engines: those named by VLLM_URLS and SGLANG_URL, or else ones started here on the CPU."""

import contextlib
import os
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from loadtest.harness.processes import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    **dict.fromkeys(
        ["DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_DISABLE_TELEMETRY", "OMP_NUM_THREADS"], "1"
    ),
    **dict.fromkeys(["VLLM_HOST_IP", "SGLANG_HOST_IP"], "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
#: vLLM's KV cache is sized in blocks, so its tokens do not depend on the dtype. The bytes only have to hold
#: the most blocks asked for: 160 blocks of this model take 113 MiB in bfloat16, and 225 MiB in float32.
COMMANDS = {
    "vllm": "-m vllm.entrypoints.openai.api_server --model {model} --host 127.0.0.1 --port {port}"
    " --dtype {dtype} --enforce-eager --max-model-len 2048 --block-size 32"
    " --kv-cache-memory-bytes 268435456 --num-gpu-blocks-override {blocks} --enable-prompt-tokens-details",
    "sglang": "-m sglang.launch_server --model-path {model} --host 127.0.0.1 --port {port}"
    " --nccl-port {other} --device cpu --attention-backend torch_native --disable-overlap-schedule"
    " --context-length 2048 --max-total-tokens 3072 --max-running-requests 32"
    " --enable-metrics --enable-cache-report",
}


@dataclass
class Engine:
    kind: str
    url: str
    log: Path | None = None

    def logged_capacity(self):
        found = re.search(r"KV cache size: ([\d,]+) tokens|max_total_num_tokens=(\d+)", self.log.read_text())
        return int((found[1] or found[2]).replace(",", ""))


def vllm_dtype():
    """On a CPU without AVX-512, vLLM prefills about six times slower in bfloat16 than in float32."""
    cpu_info = Path("/proc/cpuinfo")
    has_avx512 = cpu_info.exists() and "avx512f" in cpu_info.read_text().split()
    return "bfloat16" if has_avx512 else "float32"


@contextlib.contextmanager
def started(kind, log, blocks=None):
    home, port = Path(os.environ["ENGINES"]) / kind, free_port()
    command = COMMANDS[kind].format(
        model=MODEL, port=port, other=free_port(), blocks=blocks, dtype=vllm_dtype()
    )
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(home / "stub")}
    with log.open("w") as output:
        process = psutil.Popen(
            [home / "bin/python", *command.split()], stdout=output, stderr=subprocess.STDOUT, env=environment
        )
    try:
        yield Engine(kind, f"http://127.0.0.1:{port}", log), process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    given = [Engine("vllm", url) for url in os.environ.get("VLLM_URLS", "").replace(",", " ").split()]
    given += [Engine("sglang", url) for url in os.environ.get("SGLANG_URL", "").split()]
    if given:
        yield given
        return
    folder = tmp_path_factory.mktemp("engines")
    with contextlib.ExitStack() as stack:
        kinds = [("vllm", 96), ("vllm", 160), ("sglang", None)]
        running = [
            stack.enter_context(started(kind, folder / f"{kind}{blocks}.log", blocks))
            for kind, blocks in kinds
        ]
        for engine, process in running:
            while not is_up(engine.url):
                assert process.poll() is None, engine.log.read_text()[-3000:]
                time.sleep(1)
        yield [engine for engine, _ in running]


def is_up(url):
    try:
        return httpx.get(f"{url}/health", timeout=30).is_success
    except httpx.HTTPError:
        return False
