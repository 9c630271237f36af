"""The memory that a model's weights take, from the size of its files or else from its config."""

import re

from kvgate._plan.models.config import Config, MissingKeyError
from kvgate._plan.models.families import GATED_DELTA
from kvgate._plan.models.layers import Attention, Latent, Linear
from kvgate._plan.models.model import Model

#: Families whose MLP has no gate, and so two matrices in place of three.
_UNGATED = {
    "apertus", "arcee", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "nemotron", "opt",
    "phi", "starcoder2",
}  # fmt: skip
#: Families that use one matrix for the input and output embeddings, unless the config says otherwise.
_TIED_BY_DEFAULT = ("bloom", "cohere", "falcon", "gemma", "gpt2", "gpt_bigcode", "opt", "starcoder2")
#: Matches an entry that exempts a whole attention block from quantisation.
_WHOLE_ATTENTION = re.compile(r"self_attn(\.q_proj|\.?\*|\.\*)?\$?$")

_UNQUANTISED_BITS = 16
#: The bits for each weight in NVFP4, and those that scales add in other schemes of under 8 bits.
_NVFP4_BITS = 4.5
_SCALE_BITS = 0.25
#: Files that are this many times the size counted in 16 bits must be in float32.
_FLOAT32_SIZE_RATIO = 1.8


def total_weight_bytes(model: Model) -> int | None:
    """The total over all GPUs, or None if neither the files nor the config tell."""
    counted = count_weight_bytes(model, weight_bits(model))
    if model.file_bytes is None:
        return counted
    # Engines load a float32 checkpoint in 16 bits. Old configs name no dtype, but their size shows it.
    oversized = not model.dtype and counted is not None and model.file_bytes > _FLOAT32_SIZE_RATIO * counted
    if not model.quantization.values and (model.dtype == "float32" or oversized):
        return model.file_bytes // 2
    return model.file_bytes


def weight_bits(model: Model) -> float | None:
    """Bits for each weight of the quantised layers, scales included. None for an unknown scheme."""
    scheme = model.quantization
    if not scheme.values:
        return _UNQUANTISED_BITS
    groups = scheme.section("config_groups")
    bits = scheme.find("bits", "w_bit") or groups.section(*groups.values).section("weights").find("num_bits")
    name = f"{scheme.text('quant_method')} {scheme.text('quant_algo')}".lower()
    if "nvfp4" in f"{name} {scheme.text('format')}":
        return _NVFP4_BITS
    if "mixed" in name:
        return None
    if bits is None and ("fp4" in name or scheme.values.get("load_in_4bit")):
        bits = 4
    if bits is None and ("fp8" in name or scheme.values.get("load_in_8bit")):
        bits = 8
    return bits + _SCALE_BITS if bits is not None and bits < 8 else bits


def count_weight_bytes(model: Model, bits: float | None) -> int | None:
    """The size of the weights if the layers that are usually quantised had `bits` bits each."""
    config = model.config
    # These families mix their blocks in ways that the count below does not follow.
    unusual = config.find("hidden_size_per_layer_input") or (model.linear and model.family not in GATED_DELTA)
    if bits is None or unusual:
        return None
    try:
        tied = config.values.get("tie_word_embeddings", model.family.startswith(_TIED_BY_DEFAULT))
        embeddings = config.vocabulary * config.hidden * (1 if tied else 2)
        attention = sum(count * _mixer_parameters(model, layer) for layer, count in model.layers.items())
        attention_bits = _UNQUANTISED_BITS if _attention_is_exempt(model) else bits
        unquantised = embeddings + _vision_parameters(model.vision)
        total_bits = (
            unquantised * _UNQUANTISED_BITS + attention * attention_bits + _mlp_parameters(model) * bits
        )
    except MissingKeyError:
        return None
    return int(total_bits / 8)


def _attention_is_exempt(model: Model) -> bool:
    names = model.quantization.items("ignore", "modules_to_not_convert", "exclude_modules")
    exempt = [name for name in map(str, names) if _WHOLE_ATTENTION.search(name) and "vis" not in name]
    # An entry without a layer number is a pattern for all layers.
    return any(not re.search(r"\.\d+\.", name) for name in exempt) or len(exempt) > model.config.layers / 2


def _mixer_parameters(model: Model, layer: Attention | Latent | Linear) -> int:
    """The parameters of one layer's attention, or of the linear block that takes its place."""
    config, hidden = model.config, model.config.hidden
    if isinstance(layer, Linear):
        values = config.need("linear_num_value_heads") * config.need("linear_value_head_dim")
        return hidden * (layer.conv_channels + 2 * values)
    if isinstance(layer, Attention):
        # Qwen's hybrids gate the attention output with a third full-width matrix.
        wide_matrices = 3 if model.family in GATED_DELTA else 2
        return hidden * layer.head_dim * (wide_matrices * config.heads + 2 * layer.kv_heads)
    plain, value = config.need("qk_nope_head_dim"), config.need("v_head_dim")
    queries = config.heads * (plain + layer.rope_dim)
    query_dim = config.find("q_lora_rank")
    query = query_dim * (hidden + queries) if query_dim else hidden * queries
    latent = hidden * (layer.latent_dim + layer.rope_dim) + layer.latent_dim * config.heads * (plain + value)
    return query + latent + config.heads * value * hidden


def _mlp_parameters(model: Model) -> int:
    """The parameters of all MLPs, dense and mixture-of-experts."""
    config = model.config
    per_unit_of_width = config.hidden * (2 if model.family in _UNGATED else 3)
    dense = config.find("intermediate_size_mlp") or config.mlp_width
    experts = config.find("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    if experts is None:
        return config.layers * per_unit_of_width * dense
    expert = config.find("moe_intermediate_size", "expert_intermediate_size") or config.mlp_width
    shared = config.find("shared_expert_intermediate_size") or expert * (config.find("n_shared_experts") or 0)
    if model.family in ("llama4", "gemma4"):
        shared = config.mlp_width
    moe_period = config.find("interleave_moe_layer_step", "decoder_sparse_step") or 1
    moe_layers = max(0, config.layers - (config.find("first_k_dense_replace") or 0)) // moe_period
    return per_unit_of_width * (
        moe_layers * (experts * expert + shared) + (config.layers - moe_layers) * dense
    )


def _vision_parameters(vision: Config) -> int:
    """A transformer layer has 4 square matrices for attention, and the equal of 8 for its MLP."""
    width = vision.find("embed_dim", "hidden_size") or 0
    return 12 * width * width * (vision.find("num_hidden_layers", "depth") or 0)
