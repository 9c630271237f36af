"""SGLang's command line."""

from kvgate._engines.command_line import CacheLimit, CommandLine
from kvgate._engines.sglang import NAME
from kvgate._engines.version import Version

TOKENS_LIMIT = CacheLimit("max_total_tokens", "tokens", only_shrinks=True)

#: From this release SGLang captures CUDA graphs for prefill too, and has separate flags for the two kinds.
PREFILL_GRAPHS_SINCE = Version(0, 5, 16)
#: The data types that SGLang has no name for, and the one of the same size that it takes instead.
_KV_DTYPE_SUBSTITUTES = {"fp8": "fp8_e4m3", "float16": "bfloat16"}


class _SglangCommandLine(CommandLine):
    name = NAME
    title = "SGLang"
    oldest = Version(0, 4)
    newest = Version(1, 0, 1)

    fraction_flag = "--mem-fraction-static"
    context_flag = "--context-length"
    tensor_parallel_flag = "--tp-size"
    prefill_chunk_flag = "--chunked-prefill-size"
    max_running_flag = "--max-running-requests"
    no_prefix_cache_flag = "--disable-radix-cache"
    cache_limits = (TOKENS_LIMIT,)

    def graph_batch_flag(self, version: Version, sequences: int) -> str:
        if version < PREFILL_GRAPHS_SINCE:
            return f"--cuda-graph-max-bs {sequences}"
        return f"--cuda-graph-max-bs-decode {sequences}"

    def no_graphs_flag(self, version: Version) -> str:
        if version < PREFILL_GRAPHS_SINCE:
            return "--disable-cuda-graph"
        return "--disable-decode-cuda-graph --disable-prefill-cuda-graph"

    def kv_dtype_flag(self, dtype: str) -> str:
        return f"--kv-cache-dtype {_KV_DTYPE_SUBSTITUTES.get(dtype, dtype)}"


SGLANG = _SglangCommandLine()
