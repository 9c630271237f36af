"""Estimates of the memory that is neither weights nor KV cache, in bytes on one GPU.

Engines measure these at start-up and have no formula for them. The constants are fitted to public
start-up logs of vLLM on H100s; `docs/capacity.md` gives the errors.
"""

from kvgate._plan.gpus import Gpu
from kvgate._plan.models.model import Model
from kvgate._plan.units import GIB, MIB

#: The sampler keeps several copies of the logits: one for each sequence and vocabulary entry.
SAMPLER_BYTES_PER_LOGIT = 14
_SAMPLER_FIXED_BYTES = 110 * MIB
_ACTIVATION_ELEMENT_BYTES = 2

#: A larger GPU has a larger CUDA context.
_LARGE_GPU_BYTES = 40 * GIB
_LARGE_GPU_CONTEXT_GIB = 0.5
_SMALL_GPU_CONTEXT_GIB = 0.25
#: What the connections to the other GPUs add to the context.
_NVSWITCH_CONTEXT_GIB = 1.25
_PCIE_CONTEXT_GIB = 0.15

_ONE_GPU_BUFFERS_GIB = 0.25
_NVSWITCH_BUFFERS_GIB = 2.1
_PCIE_BUFFERS_GIB = 0.5

#: One MiB records the kernels of this many layers in one CUDA graph.
_GRAPH_LAYERS_PER_MIB = 5
#: For each element of the largest captured batch's hidden states.
_GRAPH_BUFFER_BYTES_PER_ELEMENT = 96


def cuda_context(gpu: Gpu, tp: int) -> int:
    """The CUDA context is taken before the engine first looks at free memory, so no fraction covers it."""
    size_gib = _LARGE_GPU_CONTEXT_GIB if gpu.memory > _LARGE_GPU_BYTES else _SMALL_GPU_CONTEXT_GIB
    if tp > 1:
        size_gib += _NVSWITCH_CONTEXT_GIB if gpu.nvswitch else _PCIE_CONTEXT_GIB
    return int(size_gib * GIB)


def library_buffers(gpu: Gpu, tp: int) -> int:
    """What vLLM logs as non-torch memory: kernels, cuBLAS and NCCL."""
    if tp == 1:
        return int(_ONE_GPU_BUFFERS_GIB * GIB)
    return int((_NVSWITCH_BUFFERS_GIB if gpu.nvswitch else _PCIE_BUFFERS_GIB) * GIB)


def activations(
    model: Model, tp: int, tokens: int, sequences: int, logit_bytes: int = SAMPLER_BYTES_PER_LOGIT
) -> int:
    """The higher of two peaks that never coincide: inside an MLP, and while sampling a full batch.

    Sampling is usually the higher, which is why the peak follows the vocabulary and is not divided by `tp`.
    """
    config = model.config
    # For each token, an MLP keeps three tensors of its own width and about four of the hidden size.
    mlp = tokens * _ACTIVATION_ELEMENT_BYTES * (3 * config.mlp_width // tp + 4 * config.hidden)
    hidden_states = tokens * _ACTIVATION_ELEMENT_BYTES * config.hidden
    sampling = sequences * config.vocabulary * logit_bytes + hidden_states + _SAMPLER_FIXED_BYTES
    return max(mlp, sampling)


def cuda_graphs(model: Model, count: int, largest_batch: int) -> int:
    """Each of `count` graphs records every layer's kernels, and all use the buffers of the largest batch."""
    kernels = count * model.config.layers * MIB // _GRAPH_LAYERS_PER_MIB
    return kernels + largest_batch * model.config.hidden * _GRAPH_BUFFER_BYTES_PER_ELEMENT


def graph_count(largest_batch: int) -> int:
    """How many batch sizes are captured: 1, 2 and 4, then every 8th up to 256, then every 16th."""
    below_eight = min(3, largest_batch.bit_length())
    return below_eight + min(largest_batch, 256) // 8 + max(0, largest_batch - 256) // 16
