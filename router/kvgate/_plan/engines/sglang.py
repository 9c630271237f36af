"""SGLang's rules, after its `arg_groups/memory_hook.py` and `model_executor/pool_configurator.py`."""

import shlex

from kvgate._plan import overheads
from kvgate._plan.engines.rules import Engine, Pool, Split, Version
from kvgate._plan.gpus import Gpu
from kvgate._plan.units import GIB, MIB, ceil_div

# The earliest release in which each rule was seen.
_RESERVE_BY_GPU = (0, 4, 10)
_RESERVE_BY_BATCH = (0, 5, 3)
_PREFILL_GRAPHS = (0, 5, 16)
_DECODE_GRAPH_FLAG = (0, 5, 16)
_WINDOW_POOL = {"gpt_oss": (0, 5, 9), "llama4": (0, 5, 9), "gemma4": (0, 5, 16)}
_WINDOW_POOL_FOR_ALL = (1, 0, 0)
_LARGER_STEPS_ON_SMALL_GPUS = (1, 0, 0)
_STATE_DOUBLE_BUFFER = (1, 0, 0)

# The defaults of --swa-full-tokens-ratio and --mamba-full-memory-ratio.
_WINDOW_RATIO = 0.8
_STATE_RATIO = 0.9
_ATTENTION_WORKSPACE = 512 * MIB


class Sglang(Engine):
    name = "SGLang"
    oldest = (0, 4, 0)
    newest = (1, 0, 1)
    fraction_flag = "--mem-fraction-static"
    context_flag = "--context-length"
    tp_flag = "--tp-size"
    chunk_flag = "--chunked-prefill-size"
    running_flag = "--max-running-requests"
    no_prefix_cache_flag = "--disable-radix-cache"
    when_pool_is_short = "SGLang will start, but refuse requests that long"

    def _defaults(self) -> tuple[int, int]:
        """The prefill chunk and the largest captured decode batch."""
        gpu, many = self.deployment.gpu, self.deployment.tp >= 4
        if gpu is None:
            return 4096, 160
        size = gpu.memory / GIB
        if size < 20:
            return 2048, 8
        if size < 60 and self.version >= _LARGER_STEPS_ON_SMALL_GPUS:
            return 4096, 160 if many else 128
        if size < 35:
            return 2048, 80 if many else 24
        if size < 60:
            return 4096, 160 if many else 32
        return (8192, 512 if many else 256) if size < 160 else (16384, 512)

    @property
    def batch_tokens(self) -> int:
        return self.deployment.batch_tokens or self._defaults()[0]

    @property
    def graph_batch(self) -> int:
        return self.deployment.graph_batch or self._defaults()[1]

    @property
    def _prefill_graphs(self) -> int:
        if self.version < _PREFILL_GRAPHS:
            return 0
        steps = ((0, 32, 4), (32, 256, 16), (256, 512, 32), (512, 1024, 64), (1024, 4096, 256))
        chunk = self.batch_tokens
        small = sum(max(0, min(chunk, end) - start) // step for start, end, step in steps)
        return small + max(0, chunk - 4096) // 512

    @property
    def fraction(self) -> float | None:
        gpu, tp = self.deployment.gpu, self.deployment.tp
        if self.deployment.fraction or self.deployment.kv or gpu is None:
            return self.deployment.fraction
        if self.version < _RESERVE_BY_GPU:
            return next(
                share
                for least, share in ((16, 0.79), (8, 0.81), (4, 0.85), (2, 0.87), (1, 0.88))
                if tp >= least
            )
        return max(0.01, round((1 - self._reserve(gpu) / gpu.memory) * self._vision_discount(), 3))

    def _reserve(self, gpu: Gpu) -> float:
        """What SGLang sets aside for everything but weights and KV. It is a rule of thumb, and generous."""
        tp, size = self.deployment.tp, gpu.memory / GIB
        if self.version < _RESERVE_BY_BATCH:
            return GIB * (
                2.8 + tp / 10 if size < 35 else 32 if size >= 160 else (9.5 if size < 90 else 12) + tp / 2
            )
        prefill = 1536 if self.model.is_latent and self._prefill_graphs else 8 * self._prefill_graphs
        reserve = MIB * (512 + 1.5 * max(self.batch_tokens, 2048) + 128 * tp + 2 * self.graph_batch + prefill)
        return max(reserve, 10 * GIB) if size > 60 else reserve

    def _vision_discount(self) -> float:
        vision = self.model.vision
        if not vision.values:
            return 1
        # Relative to ViT-L/14.
        size = (
            (vision.find("num_hidden_layers") or 24) / 24 * ((vision.find("hidden_size") or 1024) / 1024) ** 2
        )
        return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (size - 1)))

    def graphs(self) -> int:
        count = overheads.graph_sizes(self.graph_batch) + self._prefill_graphs
        logits = self.graph_batch * self.model.config.vocabulary * 4
        return overheads.cuda_graphs(self.model, count, self.graph_batch) + logits

    def split(self, gpu: Gpu, weights: int) -> Split:
        tp = self.deployment.tp
        activations = overheads.activations(self.model, tp, self.batch_tokens, self.graph_batch)
        graphs = self.graphs() if self.deployment.graphs is None else self.deployment.graphs
        context = overheads.cuda_context(gpu, tp)
        # The fraction covers weights and KV only. Nothing checks that the rest is enough.
        kv = max(0, int((gpu.memory - context) * (self.fraction or 1)) - weights)
        runtime = context + _ATTENTION_WORKSPACE
        return Split(gpu.memory, weights, activations, graphs, runtime, kv, doubt=context // 2)

    def pool(self, kv: int, context: int) -> Pool:
        model, tp, element = self.model, self.deployment.tp, self.deployment.element
        token = model.token_bytes(tp, element)
        if model.linear:
            return self._with_state_pool(kv, context, token)
        full = model.token_bytes(tp, element, past_window=True)
        if model.window and full and self.version >= _WINDOW_POOL.get(model.family, _WINDOW_POOL_FOR_ALL):
            tokens = int(kv / (full + _WINDOW_RATIO * (token - full)))
            window_tokens = int(tokens * _WINDOW_RATIO)
            held = min(context, model.window + self.batch_tokens)
            layout = f"{tokens:,} tokens for full layers and {window_tokens:,} for window layers"
            concurrency = min(tokens / context, window_tokens / held)
            return Pool(tokens, concurrency, context * full + held * (token - full), layout, exact=False)
        return Pool(kv // token, kv // token / context, context * token, exact=model.window is None)

    def _with_state_pool(self, kv: int, context: int, token: int) -> Pool:
        state = self.model.state_bytes(self.deployment.tp, default_element=4)
        # One slot is padding. The prefix cache needs several for each running request.
        slots = max(0, int(kv * _STATE_RATIO / (1 + _STATE_RATIO)) // state - 1)
        each = 1 if not self.deployment.prefix_caching else 5 if self.version >= _STATE_DOUBLE_BUFFER else 3
        tokens = max(0, kv - (slots + 1) * state) // token
        layout = f"{tokens:,} tokens and {slots:,} state slots; a request takes {each}"
        return Pool(
            tokens, min(tokens / context, slots // each), context * token + each * state, layout, exact=False
        )

    def notes(self) -> list[str]:
        if self.model.window or self.model.linear:
            return ["SGLang's pools for hybrids follow its source, and have not been checked against a log."]
        return []

    @staticmethod
    def graph_batch_flag(version: Version, size: int) -> str:
        return f"--cuda-graph-max-bs{'-decode' if version >= _DECODE_GRAPH_FLAG else ''} {size}"

    @staticmethod
    def no_graphs_flag(version: Version) -> str:
        if version < _DECODE_GRAPH_FLAG:
            return "--disable-cuda-graph"
        return "--disable-decode-cuda-graph --disable-prefill-cuda-graph"

    @staticmethod
    def kv_dtype_flag(dtype: str) -> str:
        return "--kv-cache-dtype " + {"fp8": "fp8_e4m3", "float16": "bfloat16"}.get(dtype, dtype)

    def launch(self, split: Split | None) -> list[str]:
        deployment, fraction = self.deployment, self.fraction
        command = ["python -m sglang.launch_server", f"--model-path {shlex.quote(self.model.name)}"]
        command += [*self._shared_flags(), f"{self.chunk_flag} {self.batch_tokens}"]
        if fraction is None and split is not None:
            # SGLang takes no size for the pool, and --max-total-tokens can only shrink it.
            free = split.total - split.runtime + _ATTENTION_WORKSPACE
            fraction = min(1, ceil_div(1000 * (split.weights + split.kv), free) / 1000)
        if fraction:
            command.append(f"{self.fraction_flag} {fraction:g}")
        if deployment.kv:
            command.append(f"--max-total-tokens {self.pool(deployment.kv, deployment.context).tokens}")
        if not deployment.prefix_caching:
            command.append(self.no_prefix_cache_flag)
        return command
