"""What doctor knows of SGLang."""

from collections.abc import Mapping
from typing import Any

from kvgate._doctor.engines.settings import Setting, as_fraction, as_inverted_switch, as_name, as_switch
from kvgate._doctor.engines.traits import EngineTraits, Tuning
from kvgate._doctor.findings import Cause
from kvgate._doctor.log_patterns import COUNT, DECIMAL, LogPatterns, Place, Step
from kvgate._engines import vllm
from kvgate._engines.client import Client, UnexpectedReply
from kvgate._engines.parsing import as_count, as_object
from kvgate._engines.sglang.api import fetch_server_info
from kvgate._engines.sglang.flags import SGLANG


def _off_if_disabled(value: Any) -> bool | None:
    """For a switch whose being false proves nothing, since another setting can turn the feature off too."""
    return False if as_switch(value) else None


_SETTINGS = {
    "context_length": Setting("context", as_count),
    "context_len": Setting("context", as_count),
    "mem_fraction_static": Setting("memory_fraction", as_fraction),
    "max_running_requests": Setting("max_running", as_count),
    "chunked_prefill_size": Setting("prefill_chunk", as_count),
    "kv_cache_dtype": Setting("kv_cache_dtype", as_name),
    "quantization": Setting("quantization", as_name),
    "tp_size": Setting("tensor_parallel", as_count),
    "disable_radix_cache": Setting("prefix_caching", as_inverted_switch),
    "disable_cuda_graph": Setting("cuda_graphs", as_inverted_switch),
    "disable_decode_cuda_graph": Setting("cuda_graphs", _off_if_disabled),
    "cuda_graph_max_bs": Setting("graph_batch", as_count),
    "cuda_graph_max_bs_decode": Setting("graph_batch", as_count),
}


async def _fetch_settings(client: Client) -> list[Mapping[str, Any]]:
    try:
        info = await fetch_server_info(client)
    except UnexpectedReply:
        return []
    # Newer releases keep the graph settings that are in force in a section of their own.
    decode_graphs = as_object(as_object(info.get("cuda_graph_config")).get("decode"))
    in_force = {
        "cuda_graph_max_bs_decode": decode_graphs.get("max_bs"),
        "disable_decode_cuda_graph": decode_graphs.get("backend") == "disabled",
    }
    return [info, in_force]


_LOG = LogPatterns(
    marks=(
        r"sglang[/.](?:srt|launch_server)",
        r"server_args=",
        r"avail mem=",
        r"mem[-_]fraction[-_]static",
        r"#running-req",
        r"#retracted_reqs",
        r"max_total_num_tokens=",
        r"Try to lower your batch size",
        r"Scheduler hit an exception",
    ),
    launches=(r"server_args=",),
    settings=(r"max_total_num_tokens=\d+, ", r"Current value: mem_fraction"),
    # Its logs show its flags, but not its version.
    release_hint_lines=(r"set --cuda-graph-max-bs",),
    release_hints={r"cuda.graph.max.bs.decode": SGLANG.newest, r"cuda.graph.max.bs\b": SGLANG.oldest},
    figures=(
        rf"max_total_num_tokens=(?P<kv_tokens>{COUNT})",
        rf"KV pool holds (?P<kv_tokens>{COUNT}) tokens, fewer than --context-length (?P<context>{COUNT})",
        rf"Load weight begin\. avail mem=(?P<free_before_weights_gib>{DECIMAL}) GB",
        rf"Load weight end\..{{0,300}}?avail mem=(?P<free_after_weights_gib>{DECIMAL}) GB",
    ),
    steps={
        r"Load weight begin": Step.LOADING,
        r"Load weight end": Step.LOADED,
        r"KV Cache is allocated": Step.KV_CACHE_ALLOCATED,
        r"Memory pool end": Step.KV_CACHE_ALLOCATED,
        r"Capturing batches": Step.CAPTURING,
        r"Capture [\w ]{0,30}graph begin": Step.CAPTURING,
        r"Capture [\w ]{0,30}graph end": Step.CAPTURED,
        r"The server is fired up": Step.READY,
        r"Prefill batch": Step.READY,
        r"Decode batch": Step.READY,
    },
    functions={
        Place.CAPTURE: "capture_one_batch_size capture_one_shape capture_cuda_graphs capture_decode_graph "
        "capture_prefill_graph init_cuda_graphs init_device_graphs init_piecewise_cuda_graphs "
        "init_cuda_graph_state",
        Place.KV_CACHE: "init_memory_pool init_memory_pools alloc_memory_pool _create_buffers",
        Place.SERVING: "event_loop_normal event_loop_overlap run_batch forward_thread_func exposed_step",
        Place.WARM_UP: "init_attention_backend init_attention_backends",
        Place.DECODE: "forward_decode",
        Place.FORWARD: "forward_extend forward_batch_generation",
    },
    # This message advises a lower memory fraction whatever went wrong, so it is not one of the failures.
    place_messages={r"Capture [\w ]{0,30}graph failed": Place.CAPTURE},
    failures={
        r"Not enough memory\. Please try to increase": Cause.NO_KV_CACHE,
        r"Loaded weights leave no GPU memory": Cause.NO_KV_CACHE,
        r"Not enough GPU memory for hybrid": Cause.NO_KV_CACHE,
        r"state cache is too small to serve": Cause.NO_KV_CACHE,
        r"Memory pool size is too small": Cause.NO_KV_CACHE,
        # These four sound like memory for activations, but it is the KV cache that has no slot left.
        r"Prefill out of memory": Cause.KV_CACHE_FULL,
        r"Decode out of memory\. Try": Cause.KV_CACHE_FULL,
        r"Out of memory\. Try to lower your batch size": Cause.KV_CACHE_FULL,
        r"alloc_req_slots runs out of memory": Cause.KV_CACHE_FULL,
        r"The memory capacity is unbalanced": Cause.GPU_SHARED,
        r"Not enough host memory": Cause.HOST,
    },
    failure_figures=(
        r"under --mem-fraction-static=(?P<too_low_fraction>\d\.\d+)",
        r"--mem-fraction-static above (?P<weights_fraction>\d\.\d+)",
    ),
    preemptions=(
        r"KV cache pool is full\. Retract requests",
        r"Decode out of memory happened",
        r"decode out of memory happened",
    ),
    aborts=(r"Out of memory even after retracting",),
    saturations=(r"token usage: (?:0\.9[5-9]|1\.00).{0,200}?#queue-req: [1-9]",),
    running_requests=(r"#running-req: (\d{1,9})",),
    prefix_cache_reports=(r"#new-token: (?P<new>\d{1,12}), #cached-token: (?P<cached>\d{1,12})",),
    deaths=(
        r"Scheduler hit an exception",
        r"TpModelWorkerClient hit an exception",
        r"Received sigquit",
        r"SIGQUIT received",
        r"Watchdog timeout",
        r"watchdog timeout",
    ),
    deaths_seen_from_outside=(r"scheduler is dead",),
    stops=(r"SIGTERM received",),
    quoted_requests=(r"(?:Receive|Finish)[\w ]*: obj=",),
)

SGLANG_TRAITS = EngineTraits(
    SGLANG.name,
    log=_LOG,
    # Some releases use vLLM as a library.
    may_log_like=(vllm.NAME,),
    settings=_SETTINGS,
    model_settings=("model_path",),
    fetch_settings=_fetch_settings,
    profiles_activations=False,
    starts_with_cache_below_context=True,
    # Its activations and graphs live outside the memory fraction, so that must leave more free than vLLM's.
    tuning=Tuning(SGLANG, highest_fraction=0.93, small_graph_batch=4),
)
