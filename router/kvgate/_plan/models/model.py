"""A model, as far as memory is concerned."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvgate._plan.models.checkpoint import Checkpoint
from kvgate._plan.models.config import Config, MissingKeyError
from kvgate._plan.models.families import language_model
from kvgate._plan.models.layers import Attention, Latent, Layer, Linear, cached_layers


@dataclass(frozen=True)
class Model:
    name: str
    family: str
    config: Config
    """The language model's own config."""
    layers: Mapping[Layer, int]
    quantization: Config
    vision: Config
    dtype: str
    file_bytes: int | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Model":
        whole = Config(checkpoint.config)
        family, config = language_model(whole)
        quantization = whole.section("quantization_config", "compression_config")
        return cls(
            name=checkpoint.name,
            family=family,
            config=config,
            layers=cached_layers(family, config),
            quantization=quantization if quantization.values else config.section("quantization_config"),
            vision=whole.section("vision_config"),
            dtype=whole.text("dtype", "torch_dtype") or config.text("dtype", "torch_dtype"),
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

    def token_bytes(self, tp: int, element: int, *, past_window: bool = False) -> int:
        """What one more token adds on one GPU, before an engine pads it."""
        return sum(
            count * layer.token_bytes(tp, element)
            for layer, count in self.attention.items()
            if not (past_window and layer.window)
        )

    def state_bytes(self, tp: int, default_element: int) -> int:
        return sum(count * layer.state_bytes(tp, default_element) for layer, count in self.linear.items())

    @property
    def declared_kv_bits(self) -> int | None:
        """The KV precision that the checkpoint asks for. Quantised weights alone do not change it."""
        scheme = self.quantization.section("kv_cache_scheme").find("num_bits")
        named = self.quantization.text("kv_cache_quant_algo", "kv_cache_scheme") or self.quantization.section(
            "quantization"
        ).text("kv_cache_quant_algo")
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
        return int(limit * factor) if kind in ("yarn", "linear", "dynamic") and 1 <= factor <= 1024 else limit

    def splits_over(self, tp: int) -> bool:
        """Heads are dealt out whole, and KV heads are either dealt out or copied evenly."""
        counts = [layer.kv_heads for layer in self.layers if isinstance(layer, Attention)]
        if any(heads % tp and tp % heads for heads in counts):
            return False
        try:
            return self.config.heads % tp == 0
        except MissingKeyError:
            return True
