"""A model, as far as memory is concerned."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvgate._plan.models.checkpoint import Checkpoint
from kvgate._plan.models.config import Config, MissingKeyError
from kvgate._plan.models.families import language_model
from kvgate._plan.models.layers import Attention, Latent, Layer, Linear, cached_layers

#: A larger RoPE scaling factor is taken for a mistake in the config.
_MAX_ROPE_FACTOR = 1024


@dataclass(frozen=True)
class Model:
    """What a plan needs to know of a checkpoint."""

    name: str
    #: Its `model_type`, which is one of those in `families.py`.
    family: str
    #: The language model's own config, which in a multimodal checkpoint is a section of config.json.
    config: Config
    #: How many layers of each shape have a cache.
    layers: Mapping[Layer, int]
    quantization: Config
    vision: Config
    dtype: str
    #: The size of the weight files, if they could be seen.
    file_bytes: int | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Model":
        root = Config(checkpoint.config)
        family, config = language_model(root)
        quantization = root.section("quantization_config", "compression_config")
        return cls(
            name=checkpoint.name,
            family=family,
            config=config,
            layers=cached_layers(family, config),
            quantization=quantization if quantization.values else config.section("quantization_config"),
            vision=root.section("vision_config"),
            dtype=root.text("dtype", "torch_dtype") or config.text("dtype", "torch_dtype"),
            file_bytes=checkpoint.file_bytes,
        )

    @property
    def attention(self) -> dict[Attention | Latent, int]:
        return {layer: count for layer, count in self.layers.items() if not isinstance(layer, Linear)}

    @property
    def linear(self) -> dict[Linear, int]:
        return {layer: count for layer, count in self.layers.items() if isinstance(layer, Linear)}

    @property
    def window(self) -> int | None:
        return max((layer.window for layer in self.attention if layer.window), default=None)

    @property
    def is_latent(self) -> bool:
        return any(isinstance(layer, Latent) for layer in self.layers)

    @property
    def is_sparse(self) -> bool:
        return any(isinstance(layer, Latent) and layer.index_dim for layer in self.layers)

    def token_bytes(self, tp: int, element_bytes: int, *, past_window: bool = False) -> int:
        """What one more token adds on one GPU, before an engine pads it.

        With `past_window`, the request is longer than every window, so only full-attention layers grow.
        """
        return sum(
            count * layer.token_bytes(tp, element_bytes)
            for layer, count in self.attention.items()
            if not (past_window and layer.window)
        )

    def state_bytes(self, tp: int, default_element_bytes: int) -> int:
        """One request's states in all the linear layers, on one GPU."""
        return sum(
            count * layer.state_bytes(tp, default_element_bytes) for layer, count in self.linear.items()
        )

    @property
    def declared_kv_bits(self) -> int | None:
        """The KV precision that the checkpoint asks for. Quantised weights alone do not change it."""
        scheme = self.quantization.section("kv_cache_scheme").find("num_bits")
        nested = self.quantization.section("quantization").text("kv_cache_quant_algo")
        named = self.quantization.text("kv_cache_quant_algo", "kv_cache_scheme") or nested
        return scheme or {"FP8": 8, "NVFP4": 4}.get(named.upper())

    @property
    def context_limit(self) -> int | None:
        """The context that an engine serves when it is given no limit."""
        limit = self.config.find("max_position_embeddings", "n_positions", "seq_length", "model_max_length")
        rope = self.config.section("rope_scaling", "rope_parameters")
        kind, factor = rope.text("rope_type", "type"), rope.values.get("factor")
        # Gemma 3's limit already includes its scaling factor.
        if limit is None or self.family == "gemma3" or not isinstance(factor, int | float):
            return limit
        if kind == "yarn":
            limit = rope.find("original_max_position_embeddings") or limit
        is_scaled = kind in ("yarn", "linear", "dynamic") and 1 <= factor <= _MAX_ROPE_FACTOR
        return int(limit * factor) if is_scaled else limit

    def splits_over(self, tp: int) -> bool:
        """Whether `tp` GPUs can each take as many query heads, and as many KV heads or copies of one."""
        counts = [layer.kv_heads for layer in self.layers if isinstance(layer, Attention)]
        if any(heads % tp and tp % heads for heads in counts):
            return False
        try:
            return self.config.heads % tp == 0
        except MissingKeyError:
            return True
