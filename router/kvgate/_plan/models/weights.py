"""The memory that a model's weights take, from the size of its files or else from its config."""

import re

from kvgate._plan.models.config import Config, MissingKeyError
from kvgate._plan.models.families import GATED_DELTA
from kvgate._plan.models.layers import Attention, Latent, Linear
from kvgate._plan.models.model import Model

# Their MLP has two matrices where the others' has three.
_UNGATED = {
    "apertus", "arcee", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "nemotron", "opt",
    "phi", "starcoder2",
}  # fmt: skip
_TIED_BY_DEFAULT = ("bloom", "cohere", "falcon", "gemma", "gpt2", "gpt_bigcode", "opt", "starcoder2")
_WHOLE_ATTENTION = re.compile(r"self_attn(\.q_proj|\.?\*|\.\*)?\$?$")


def weight_bytes(model: Model) -> int | None:
    """The total over all GPUs, or None if neither the files nor the config tell."""
    counted = counted_bytes(model, weight_bits(model))
    if model.file_bytes is None:
        return counted
    # Engines load a float32 checkpoint in 16 bits. Old configs name no dtype, but the size betrays it.
    oversized = not model.dtype and counted is not None and model.file_bytes > 1.8 * counted
    if not model.quantization.values and (model.dtype == "float32" or oversized):
        return model.file_bytes // 2
    return model.file_bytes


def weight_bits(model: Model) -> float | None:
    """Bits for each weight of the quantised layers, scales included. None for an unknown scheme."""
    scheme = model.quantization
    if not scheme.values:
        return 16
    groups = scheme.section("config_groups")
    bits = scheme.find("bits", "w_bit") or groups.section(*groups.values).section("weights").find("num_bits")
    name = f"{scheme.text('quant_method')} {scheme.text('quant_algo')}".lower()
    if "nvfp4" in f"{name} {scheme.text('format')}":
        return 4.5
    if "mixed" in name:
        return None
    if bits is None and ("fp4" in name or scheme.values.get("load_in_4bit")):
        bits = 4
    if bits is None and ("fp8" in name or scheme.values.get("load_in_8bit")):
        bits = 8
    return bits + 0.25 if bits is not None and bits < 8 else bits


def counted_bytes(model: Model, bits: float | None) -> int | None:
    """The size of the weights if the layers that are usually quantised had `bits` bits each."""
    config = model.config
    # These families mix their blocks in ways that the count below does not follow.
    unusual = config.find("hidden_size_per_layer_input") or (model.linear and model.family not in GATED_DELTA)
    if bits is None or unusual:
        return None
    try:
        tied = config.values.get("tie_word_embeddings", model.family.startswith(_TIED_BY_DEFAULT))
        embeddings = config.vocabulary * config.hidden * (1 if tied else 2)
        attention = sum(count * _mixer(model, layer) for layer, count in model.layers.items())
        attention_bits = 16 if _attention_is_exempt(model) else bits
        total = (embeddings + _vision(model.vision)) * 16 + attention * attention_bits + _mlps(model) * bits
    except MissingKeyError:
        return None
    return int(total / 8)


def _attention_is_exempt(model: Model) -> bool:
    names = model.quantization.items("ignore", "modules_to_not_convert", "exclude_modules")
    exempt = [name for name in map(str, names) if _WHOLE_ATTENTION.search(name) and "vis" not in name]
    # An entry without a layer number is a pattern for all layers.
    return any(not re.search(r"\.\d+\.", name) for name in exempt) or len(exempt) > model.config.layers / 2


def _mixer(model: Model, layer: Attention | Latent | Linear) -> int:
    config, hidden = model.config, model.config.hidden
    if isinstance(layer, Linear):
        values = config.need("linear_num_value_heads") * config.need("linear_value_head_dim")
        return hidden * (layer.conv_channels + 2 * values)
    if isinstance(layer, Attention):
        # Qwen's hybrids gate the attention output with a third full-width matrix.
        wide = 3 if model.family in GATED_DELTA else 2
        return hidden * layer.head_dim * (wide * config.heads + 2 * layer.kv_heads)
    plain, value = config.need("qk_nope_head_dim"), config.need("v_head_dim")
    queries = config.heads * (plain + layer.rope_dim)
    rank = config.find("q_lora_rank")
    query = rank * (hidden + queries) if rank else hidden * queries
    latent = hidden * (layer.rank + layer.rope_dim) + layer.rank * config.heads * (plain + value)
    return query + latent + config.heads * value * hidden


def _mlps(model: Model) -> int:
    config = model.config
    column = config.hidden * (2 if model.family in _UNGATED else 3)
    dense = config.find("intermediate_size_mlp") or config.mlp_width
    experts = config.find("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    if experts is None:
        return config.layers * column * dense
    expert = config.find("moe_intermediate_size", "expert_intermediate_size") or config.mlp_width
    shared = config.find("shared_expert_intermediate_size") or expert * (config.find("n_shared_experts") or 0)
    if model.family in ("llama4", "gemma4"):
        shared = config.mlp_width
    step = config.find("interleave_moe_layer_step", "decoder_sparse_step") or 1
    sparse = max(0, config.layers - (config.find("first_k_dense_replace") or 0)) // step
    return column * (sparse * (experts * expert + shared) + (config.layers - sparse) * dense)


def _vision(vision: Config) -> int:
    width = vision.find("embed_dim", "hidden_size") or 0
    return 12 * width * width * (vision.find("num_hidden_layers", "depth") or 0)
