"""Estimates of the memory that is neither weights nor KV cache, on one GPU.

Engines measure these at start-up and have no formula for them. The constants are fitted to public
start-up logs of vLLM on H100s; `docs/capacity.md` gives the errors.
"""

from kvgate._plan.gpus import Gpu
from kvgate._plan.models.model import Model
from kvgate._plan.units import GIB, MIB


def cuda_context(gpu: Gpu, tp: int) -> int:
    """Taken before the engine first looks at free memory, so no memory fraction covers it."""
    alone = 0.5 if gpu.memory > 40 * GIB else 0.25
    peers = 0 if tp == 1 else 1.25 if gpu.nvswitch else 0.15
    return int((alone + peers) * GIB)


def library_buffers(gpu: Gpu, tp: int) -> int:
    """What vLLM logs as non-torch memory: kernels, cuBLAS and NCCL."""
    return int((0.25 if tp == 1 else 2.1 if gpu.nvswitch else 0.5) * GIB)


def activations(model: Model, tp: int, tokens: int, sequences: int, logit_bytes: int = 14) -> int:
    """The higher of two peaks that never coincide: inside an MLP, and while sampling a full batch.

    Sampling usually wins, which is why the peak follows the vocabulary and ignores tensor parallelism.
    """
    config = model.config
    mlp = tokens * 2 * (3 * config.mlp_width // tp + 4 * config.hidden)
    sampling = sequences * config.vocabulary * logit_bytes + tokens * 2 * config.hidden + 110 * MIB
    return max(mlp, sampling)


def cuda_graphs(model: Model, graphs: int, largest_batch: int) -> int:
    """Each graph records every layer's kernels, and all share the buffers of the largest batch."""
    return graphs * model.config.layers * MIB // 5 + largest_batch * model.config.hidden * 96


def graph_sizes(largest_batch: int) -> int:
    """How many batch sizes are captured: 1, 2 and 4, then every 8th to 256, then every 16th."""
    small = min(3, largest_batch.bit_length())
    return small + min(largest_batch, 256) // 8 + max(0, largest_batch - 256) // 16
