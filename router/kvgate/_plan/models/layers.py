"""What each layer of a model keeps in the cache."""

from collections import Counter
from dataclasses import dataclass

from kvgate._plan.models.config import Config
from kvgate._plan.models.families import FULL_ATTENTION_PERIOD, GATED_DELTA, LATENT, MAMBA
from kvgate._support.errors import UserError

_MAX_LAYERS = 4096
_16_BIT_BYTES = 2
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
#: The sparse-attention kernels store a 4-byte scale with each 128 FP8 values.
_FP8_VALUES_PER_SCALE = 128
_FP8_SCALE_BYTES = 4
#: The names that configs give to layers, and the kind of cache that each has. The one-character names are
#: from Nemotron-H's `hybrid_override_pattern`.
_KINDS = {
    "full_attention": "full", "attention": "full", "*": "full", "deepseek_sparse_attention": "full",
    "sliding_attention": "sliding", "chunked_attention": "chunked",
    "linear_attention": "linear", "mamba": "linear", "M": "linear",
    "mlp": "none", "moe": "none", "-": "none", "E": "none",
}  # fmt: skip


@dataclass(frozen=True)
class Attention:
    """A layer that keeps a key and a value for each token: for all tokens, or for those in a window."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    #: Whether the window jumps a whole chunk at a time, as in Llama 4, instead of sliding.
    chunked: bool = False

    def token_bytes(self, tp: int, element_bytes: int) -> int:
        # A key and a value. With more GPUs than KV heads, each GPU still has a whole head.
        return 2 * max(1, self.kv_heads // tp) * self.head_dim * element_bytes


@dataclass(frozen=True)
class Latent:
    """A layer that keeps one compressed vector for each token (MLA). Every GPU has a full copy."""

    #: The config's `kv_lora_rank`.
    latent_dim: int
    rope_dim: int
    #: With sparse attention, as in DeepSeek-V3.2, the width of the indexer's key.
    index_dim: int = 0
    window = None

    def token_bytes(self, tp: int, element_bytes: int) -> int:
        if not self.index_dim:
            return (self.latent_dim + self.rope_dim) * element_bytes
        # Whatever the cache's data type, the sparse kernels keep the rope part in 16 bits and the key in FP8.
        latent = _scaled_fp8_bytes(self.latent_dim) if element_bytes == 1 else self.latent_dim * element_bytes
        return latent + self.rope_dim * _16_BIT_BYTES + _scaled_fp8_bytes(self.index_dim)


def _scaled_fp8_bytes(values: int) -> int:
    return values + values // _FP8_VALUES_PER_SCALE * _FP8_SCALE_BYTES


@dataclass(frozen=True)
class Linear:
    """A layer that keeps a recurrent state of fixed size for each request, whatever the request's length."""

    conv_channels: int
    conv_kernel: int
    state_values: int
    #: The bytes in a value of the state, if the model decides that and not the engine.
    state_element_bytes: int | None

    def state_bytes(self, tp: int, default_element_bytes: int) -> int:
        """One request's state on one GPU: the convolution's last inputs, and the recurrent matrix."""
        convolution = self.conv_channels * (self.conv_kernel - 1) * _16_BIT_BYTES
        recurrent = self.state_values * (self.state_element_bytes or default_element_bytes)
        return (convolution + recurrent) // tp


Layer = Attention | Latent | Linear


def cached_layers(family: str, config: Config) -> Counter[Layer]:
    """How many layers of each shape have a cache of their own."""
    kinds = _kinds(family, config)
    # Gemma 3n and the small Gemma 4 models reuse earlier layers' cache in their last layers.
    kinds = kinds[: max(0, len(kinds) - (config.find("num_kv_shared_layers") or 0))]
    layers: Counter[Layer] = Counter()
    for index, kind in enumerate(kinds):
        if kind == "linear":
            layers[_linear(family, config)] += 1
        elif kind != "none":
            layers[_latent(config) if family in LATENT else _attention(family, config, kind, index)] += 1
    if all(isinstance(layer, Linear) for layer in layers):
        raise UserError("this model has no attention layers, so it has no KV cache to plan.")
    return layers


def _kinds(family: str, config: Config) -> list[str]:
    """Each layer's kind, as a value of `_KINDS`: from the config's list, or else by the family's rule."""
    named = config.items("layer_types", "layers_block_type") or list(config.text("hybrid_override_pattern"))
    count = len(named) if family in MAMBA and named else config.layers
    if count > _MAX_LAYERS:
        raise UserError(f"config.json: {count:,} layers cannot be right.")
    if named:
        if unknown := [name for name in named if str(name) not in _KINDS]:
            raise UserError(f"unknown layer type {unknown[0]!r}: kvgate does not know what it caches.")
        if len(named) < count:
            raise UserError(f"config.json has {count} layers, but layer_types lists {len(named)}.")
        return [_KINDS[name] for name in named[:count]]
    if family in MAMBA:
        raise UserError("config.json has no layer_types or hybrid_override_pattern.")
    if family == "kimi_linear":
        linear = config.section("linear_attn_config").items("kda_layers")
        return ["linear" if number in linear else "full" for number in range(1, count + 1)]
    if family in GATED_DELTA:
        return _interleaved(
            "linear", config.find("full_attention_interval") or FULL_ATTENTION_PERIOD[family], count
        )
    if family == "llama4":
        return _interleaved(
            "chunked", config.find("no_rope_layer_interval") or FULL_ATTENTION_PERIOD[family], count
        )
    if _window(family, config, "sliding") is None:
        return ["full"] * count
    if family in FULL_ATTENTION_PERIOD:
        # EXAONE spells its period out, as "LLLG".
        period = len(config.text("sliding_window_pattern")) or config.find(
            "sliding_window_pattern", "_sliding_window_pattern"
        )
        return _interleaved("sliding", period or FULL_ATTENTION_PERIOD[family], count)
    # Despite its name, this counts the leading layers that have no window.
    first = config.find("max_window_layers") or 0
    return ["sliding" if index >= first else "full" for index in range(count)]


def _interleaved(kind: str, period: int, count: int) -> list[str]:
    """Layers of `kind`, with full attention in the last layer of every `period`."""
    return [kind if number % period else "full" for number in range(1, count + 1)]


def _window(family: str, config: Config, kind: str) -> int | None:
    if kind == "chunked":
        return config.find("attention_chunk_size")
    # Qwen's configs carry a window that is off unless this switch says otherwise.
    if kind == "sliding" and config.values.get("use_sliding_window", not family.startswith("qwen")):
        return config.find("sliding_window")
    return None


def _attention(family: str, config: Config, kind: str, index: int) -> Attention:
    kv_heads, head_dim = _kv_heads(config), config.head_dim
    if family == "gemma4" and kind == "full":
        # Engines store both K and V even where `attention_k_eq_v` gives them the same weights.
        head_dim = config.need("global_head_dim")
        if config.values.get("attention_k_eq_v", True):
            kv_heads = config.find("num_global_key_value_heads") or kv_heads
    overrides = config.section("per_layer_config").section(str(index), f"{index:02}")
    window = _window(family, config, kind)
    return Attention(
        overrides.find("num_key_value_heads") or kv_heads,
        overrides.find("head_dim") or head_dim,
        window,
        chunked=kind == "chunked" and window is not None,
    )


def _kv_heads(config: Config) -> int:
    if config.values.get("multi_query") and not config.values.get("new_decoder_architecture"):
        return 1
    return config.find("num_key_value_heads", "num_kv_heads", "multi_query_group_num") or config.heads


def _latent(config: Config) -> Latent:
    if "shared" in config.items("indexer_types") or (config.find("index_topk_freq") or 1) > 1:
        raise UserError(
            "this model shares sparse-attention indexers between layers, which kvgate cannot size."
        )
    return Latent(
        config.need("kv_lora_rank"), config.need("qk_rope_head_dim"), config.find("index_head_dim") or 0
    )


def _linear(family: str, config: Config) -> Linear:
    declared = _DTYPE_BYTES.get(config.text("mamba_ssm_dtype", "mamba_ssm_cache_dtype"))
    if family in GATED_DELTA:
        key_dim = config.need("linear_key_head_dim")
        keys = config.need("linear_num_key_heads") * key_dim
        values = config.need("linear_num_value_heads") * config.need("linear_value_head_dim")
        return Linear(2 * keys + values, config.need("linear_conv_kernel_dim"), values * key_dim, declared)
    if family == "kimi_linear":
        section = config.section("linear_attn_config")
        width = section.need("num_heads") * section.head_dim
        return Linear(
            3 * width,
            section.need("short_conv_kernel_size"),
            width * section.head_dim,
            _DTYPE_BYTES["float32"],
        )
    if family in MAMBA:
        width = config.need("mamba_num_heads", "mamba_n_heads") * config.need(
            "mamba_head_dim", "mamba_d_head"
        )
        state = config.need("ssm_state_size", "mamba_d_state")
        channels = width + 2 * config.need("n_groups", "mamba_n_groups") * state
        return Linear(channels, config.need("conv_kernel", "mamba_d_conv"), width * state, declared)
    raise UserError(f"config.json lists linear layers, which kvgate does not know for {family} models.")
