"""vLLM's command line, and the defaults that both `plan` and `doctor` need."""

from kvgate._engines.command_line import CacheLimit, CommandLine
from kvgate._engines.version import Version
from kvgate._engines.vllm import NAME

BLOCKS_LIMIT = CacheLimit("num_gpu_blocks_override", "blocks")
BYTES_LIMIT = CacheLimit("kv_cache_memory_bytes", "bytes")
BYTES_LIMIT_SINCE = Version(0, 10, 2)

_HIGHER_DEFAULT_FRACTION_SINCE = Version(0, 20)
#: From this release the KV cache takes the memory that is free after warm-up, unless a fraction is given.
FILLS_FREE_MEMORY_SINCE = Version(0, 34)


def default_fraction(version: Version) -> float | None:
    """The default of `--gpu-memory-utilization`, or `None` in releases that fill the free memory."""
    if version >= FILLS_FREE_MEMORY_SINCE:
        return None
    return 0.92 if version >= _HIGHER_DEFAULT_FRACTION_SINCE else 0.9


class _VllmCommandLine(CommandLine):
    name = NAME
    title = "vLLM"
    oldest = Version(0, 6)
    newest = Version(0, 35)

    fraction_flag = "--gpu-memory-utilization"
    context_flag = "--max-model-len"
    tensor_parallel_flag = "--tensor-parallel-size"
    prefill_chunk_flag = "--max-num-batched-tokens"
    max_running_flag = "--max-num-seqs"
    no_prefix_cache_flag = "--no-enable-prefix-caching"
    cache_limits = (BLOCKS_LIMIT, BYTES_LIMIT)

    def graph_batch_flag(self, version: Version, sequences: int) -> str:
        # This flag also lowers the sampler's peak memory, which the flag for capture sizes would not.
        return f"{self.max_running_flag} {sequences}"

    def no_graphs_flag(self, version: Version) -> str:
        return "--enforce-eager"

    def kv_dtype_flag(self, dtype: str) -> str:
        return f"--kv-cache-dtype {dtype}"


VLLM = _VllmCommandLine()
