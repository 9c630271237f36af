"""vLLM's rules, after its `v1/core/kv_cache_utils.py` and `v1/worker/gpu_worker.py`."""

import shlex
from dataclasses import dataclass

from kvgate._plan import overheads
from kvgate._plan.engines.rules import Engine, Pool, Split, Version
from kvgate._plan.gpus import Gpu
from kvgate._plan.models.families import MAMBA
from kvgate._plan.models.layers import Attention, Layer, Linear
from kvgate._plan.units import GIB, ceil_div
from kvgate._support.errors import UserError

# The earliest release in which each rule was seen.
_HYBRID_POOL = (0, 9, 1)
_LINEAR_LAYERS = (0, 10, 2)
_KV_BYTES_FLAG = (0, 10, 2)
_FULL_GRAPHS = (0, 11, 0)
_LINEAR_PREFIX_CACHING = (0, 15, 0)
_CHUNKED_POOL = (0, 15, 0)
_LEAN_SAMPLER = (0, 17, 0)
_NEMOTRON_STATE_IN_32_BITS = (0, 20, 0)
_FRACTION_092 = (0, 20, 0)
_GRAPHS_IN_FRACTION = (0, 21, 0)
_TOKENS_FROM_CONCURRENCY = (0, 21, 0)
_TWO_BATCHES_IN_FLIGHT = (0, 26, 0)
_LINEAR_PREFIX_CACHING_BY_DEFAULT = (0, 26, 0)
_LATENT_BLOCKS_OF_128 = (0, 27, 0)
_ALIGN_BY_DEFAULT = (0, 28, 0)
_MAMBA_CHECKPOINTS = (0, 32, 0)
_STATE_CHECKPOINTS = (0, 33, 0)
_BLOCKS_OF_64 = (0, 34, 0)
_MEASURED_POOL = (0, 34, 0)
# Layer counts within this ratio of each other are padded up to the largest, not cut to the smallest.
_PAD_UP_RATIOS = (((0, 18, 0), 1.5), ((0, 12, 0), 1.25), ((0, 0, 0), 1.0))


@dataclass(frozen=True)
class _Groups:
    """Layers of one shape, in groups that each take their own blocks from the one pool."""

    layer: Layer
    count: int
    block_tokens: int


class Vllm(Engine):
    name = "vLLM"
    oldest = (0, 6, 0)
    newest = (0, 35, 0)
    fraction_flag = "--gpu-memory-utilization"
    context_flag = "--max-model-len"
    tp_flag = "--tensor-parallel-size"
    chunk_flag = "--max-num-batched-tokens"
    running_flag = "--max-num-seqs"
    no_prefix_cache_flag = "--no-enable-prefix-caching"
    when_pool_is_short = "vLLM will refuse to start"

    @property
    def _on_large_gpu(self) -> bool:
        gpu = self.deployment.gpu
        return gpu is not None and gpu.memory >= 70 * GIB and not gpu.name.startswith("A100")

    @property
    def batch_tokens(self) -> int:
        gpu = self.deployment.gpu
        default = 2048 if gpu is None or not self._on_large_gpu else 8192 if gpu.memory < 160 * GIB else 16384
        return self.deployment.batch_tokens or default

    @property
    def graph_batch(self) -> int:
        return min(self.deployment.graph_batch or (1024 if self._on_large_gpu else 256), self.batch_tokens)

    @property
    def fraction(self) -> float | None:
        if self.deployment.fraction or self.deployment.kv:
            return self.deployment.fraction
        return self.default_fraction(self.version)

    @staticmethod
    def default_fraction(version: Version) -> float | None:
        """None where the pool takes all that is free."""
        return None if version >= _MEASURED_POOL else 0.92 if version >= _FRACTION_092 else 0.9

    def graphs(self) -> int:
        limit = 1024 if self.model.family == "gpt_oss" else 512
        largest = min(2 * self.graph_batch, limit, self.batch_tokens)
        count = overheads.graph_sizes(largest)
        if self.version >= _FULL_GRAPHS:
            count += overheads.graph_sizes(min(self.graph_batch, largest))
        return overheads.cuda_graphs(self.model, count, largest)

    def split(self, gpu: Gpu, weights: int) -> Split:
        tp = self.deployment.tp
        logit_bytes = 14 if self.version >= _LEAN_SAMPLER else 38
        activations = overheads.activations(self.model, tp, self.batch_tokens, self.graph_batch, logit_bytes)
        graphs = self.graphs() if self.deployment.graphs is None else self.deployment.graphs
        context, buffers = overheads.cuda_context(gpu, tp), overheads.library_buffers(gpu, tp)
        # Older releases capture graphs after sizing the pool, out of whatever the fraction left over.
        profiled = activations + buffers + (graphs if self.version >= _GRAPHS_IN_FRACTION else 0)
        budget = int(gpu.memory * (self.fraction or 1))
        if self.version >= _MEASURED_POOL:
            budget = min(budget, gpu.memory - context - _measured_margin(activations))
        kv = max(0, budget - weights - profiled)
        return Split(gpu.memory, weights, activations, graphs, context + buffers, kv, doubt=profiled // 4)

    def margin(self, split: Split) -> int:
        return (
            _measured_margin(split.activations) if self.version >= _MEASURED_POOL else super().margin(split)
        )

    def pool(self, kv: int, context: int) -> Pool:
        block_bytes, groups = self._layout()
        blocks = kv // block_bytes
        needed = sum(group.count * self._request_blocks(group, context) for group in groups)
        concurrency = blocks / needed
        block_tokens = min(group.block_tokens for group in groups)
        if self.version >= _TOKENS_FROM_CONCURRENCY:
            tokens = int(concurrency * context)
        else:
            tokens = blocks // sum(group.count for group in groups) * block_tokens
        layout = f"{blocks:,} blocks of {block_bytes:,} bytes; a full request takes {needed:,}"
        # Beside linear layers, a latent cache's block size depends on the kernel that vLLM picks.
        exact = not (self.model.linear and self.model.is_latent)
        return Pool(tokens, concurrency, needed * block_bytes, layout, exact)

    def _layout(self) -> tuple[int, list[_Groups]]:
        """The bytes in a block, and the groups that share the pool."""
        model, tp, element = self.model, self.deployment.tp, self.deployment.element
        if model.linear and self.version < _LINEAR_LAYERS:
            raise UserError("kvgate knows vLLM's cache for linear layers only from version 0.10.2.")
        widths = {layer: layer.token_bytes(tp, element) for layer in model.attention}
        block = 64 if self.version >= _BLOCKS_OF_64 or model.is_sparse else 16
        if not self._keeps_windows_apart():
            return block * model.token_bytes(tp, element), [_Groups(Attention(1, 1), 1, block)]
        widest = max(widths.values())
        wide_state = model.family == "nemotron_h" and self.version >= _NEMOTRON_STATE_IN_32_BITS
        for layer in model.linear:
            # A state fills one page, so the attention block grows until its page is as large.
            step = 128 if model.is_latent and self.version >= _LATENT_BLOCKS_OF_128 else block
            block = step * ceil_div(layer.state_bytes(tp, 4 if wide_state else 2), step * widest)
        # Narrower layers fill the same page by putting more tokens in a block.
        tokens: dict[Layer, int] = {
            layer: block * (1 if widest % width else widest // width) for layer, width in widths.items()
        }
        fewest, most = min(model.layers.values()), max(model.layers.values())
        ratio = next(ratio for since, ratio in _PAD_UP_RATIOS if self.version >= since)
        size = most if most < fewest * ratio else fewest
        return size * block * widest, [
            _Groups(layer, ceil_div(count, size), tokens.get(layer, block))
            for layer, count in model.layers.items()
        ]

    def _keeps_windows_apart(self) -> bool:
        """Otherwise every layer keeps every token, whatever its window."""
        if self.model.linear:
            return True
        since = _CHUNKED_POOL if self.model.family == "llama4" else _HYBRID_POOL
        return self.model.window is not None and self.version >= since

    def _request_blocks(self, group: _Groups, context: int) -> int:
        layer = group.layer
        if isinstance(layer, Linear):
            # Caching keeps the last block boundary's state too, and later a checkpoint within a prefill.
            since = _MAMBA_CHECKPOINTS if self.model.family in MAMBA else _STATE_CHECKPOINTS
            return 1 if not self._caches_states else 3 if self.version >= since else 2
        if not isinstance(layer, Attention) or layer.window is None:
            return ceil_div(context, group.block_tokens)
        # Blocks that left the window are freed only after the steps that read them have finished.
        in_flight = self.batch_tokens * (2 if self.version >= _TWO_BATCHES_IN_FLIGHT else 1)
        if layer.chunked:
            return ceil_div(min(layer.window + in_flight, context), group.block_tokens)
        # One more, because a sliding window may start in the middle of a block.
        return ceil_div(min(layer.window - 1 + in_flight, context), group.block_tokens) + 1

    @property
    def _caches_states(self) -> bool:
        wanted = self.deployment.prefix_caching and bool(self.model.linear)
        return wanted and self.version >= _LINEAR_PREFIX_CACHING

    def notes(self) -> list[str]:
        notes = []
        if self.model.window or self.model.linear:
            notes.append(
                "KV tokens is what vLLM logs: concurrency x context. Shorter requests hold fewer in all."
                if self.version >= _TOKENS_FROM_CONCURRENCY
                else "KV tokens is what vLLM logs, which before 0.21 misleads here. Go by concurrency."
            )
        if self.model.window and not (self.deployment.gpu or self.deployment.batch_tokens):
            notes.append(
                f"Steps of {self.batch_tokens:,} tokens are assumed. An H100 defaults to 8,192, which lowers "
                "concurrency: give --gpu or --max-num-batched-tokens."
            )
        if self._caches_states and self.version < _LINEAR_PREFIX_CACHING_BY_DEFAULT:
            notes.append(
                "Prefix caching is planned for, as routing by prefix needs it, but this vLLM leaves it off "
                "for linear layers unless asked. Add --no-prefix-caching to match such a log."
            )
        return notes

    @staticmethod
    def graph_batch_flag(version: Version, size: int) -> str:
        # This lowers the sampling peak as well, which the capture-size flag would not.
        return f"{Vllm.running_flag} {size}"

    @staticmethod
    def no_graphs_flag(version: Version) -> str:
        return "--enforce-eager"

    @staticmethod
    def kv_dtype_flag(dtype: str) -> str:
        return f"--kv-cache-dtype {dtype}"

    def launch(self, split: Split | None) -> list[str]:
        deployment = self.deployment
        command = [f"vllm serve {shlex.quote(self.model.name)}", *self._shared_flags()]
        command.append(f"{self.chunk_flag} {self.batch_tokens}")
        if self.fraction:
            command.append(f"{self.fraction_flag} {self.fraction:g}")
        if deployment.kv and self.version >= _KV_BYTES_FLAG:
            command.append(f"--kv-cache-memory-bytes {deployment.kv}")
        elif deployment.kv:
            command.append(f"--num-gpu-blocks-override {deployment.kv // self._layout()[0]}")
        if not deployment.prefix_caching:
            command.append(self.no_prefix_cache_flag)
        if self._caches_states and self.version < _LINEAR_PREFIX_CACHING_BY_DEFAULT:
            command.append("--enable-prefix-caching")
        if self._caches_states and self.version < _ALIGN_BY_DEFAULT:
            # Mamba models would otherwise keep a state for every block of every request.
            command.append("--mamba-cache-mode align")
        return command


def _measured_margin(activations: int) -> int:
    return max(GIB, activations * 3 // 4)
