"""Reading config.json, and each engine's KV cache for each kind of attention."""

import plan_models as models
import pytest

GIB = 1 << 30


def gemma4(**changes):
    return models.GEMMA4_31B | {"text_config": models.GEMMA4_31B["text_config"] | changes}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


# fmt: off
@pytest.mark.parametrize(("model", "flags", "size"), [
    pytest.param(without(models.LLAMA_8B, "num_key_value_heads"), "", 2 * 32 * 32 * 128 * 2, id="multi-head"),
    pytest.param(models.LLAMA_8B | {"head_dim": None}, "", 2 * 32 * 8 * 128 * 2, id="null-head-dim"),
    pytest.param(models.LLAMA_8B | {"torch_dtype": "float32"}, "", 2 * 32 * 8 * 128 * 2, id="float32"),
    pytest.param(models.LLAMA_8B, "--tp 16", 2 * 32 * 1 * 128 * 2, id="more-gpus-than-kv-heads"),
    pytest.param(without(models.LLAMA_8B, "model_type") | {"architectures": ["LlamaForCausalLM"]}, "",
                 2 * 32 * 8 * 128 * 2, id="named-by-architecture"),
    pytest.param({"model_type": "internvl_chat", "llm_config": models.QWEN25_7B}, "", 2 * 28 * 4 * 128 * 2,
                 id="llm-config"),
    pytest.param({"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}, "", 2 * 12 * 768 * 2,
                 id="gpt2-names"),
    pytest.param({"model_type": "falcon", "num_hidden_layers": 32, "num_attention_heads": 71,
                  "hidden_size": 4544}, "", 2 * 32 * 64 * 2, id="multi-query"),
    pytest.param(models.DEEPSEEK_V3, "--tp 8", 61 * 576 * 2, id="latent-is-not-split"),
    pytest.param(models.DEEPSEEK_V32, "", 61 * (576 * 2 + 132), id="sparse-indexer"),
    pytest.param(models.QWEN3_NEXT, "", 2 * 12 * 2 * 256 * 2, id="linear-layers-add-nothing"),
    pytest.param(models.NEMOTRON_H_56B, "", 2 * 10 * 8 * 128 * 2, id="mamba-pattern"),
    pytest.param(gemma4(num_kv_shared_layers=30), "", 25 * 16384 + 5 * 8192, id="shared-kv-layers"),
    pytest.param(gemma4(num_global_key_value_heads=None, per_layer_config={
        str(n): {"head_dim": 512, "num_key_value_heads": 4} for n in range(5, 60, 6)}), "",
        50 * 16384 + 10 * 8192, id="per-layer-config"),
    pytest.param(models.LLAMA_70B_FP8, "", 320 * 1024, id="fp8-weights-leave-kv-alone"),
    pytest.param(models.LLAMA_70B | {"quantization_config": {"kv_cache_scheme": models.FP8_KV}}, "",
                 160 * 1024, id="checkpoint-asks-for-fp8-kv"),
    pytest.param(models.GEMMA4_31B_NVFP4, "--kv-cache-dtype bfloat16", 50 * 16384 + 10 * 8192,
                 id="flag-beats-checkpoint"),
])
def test_the_bytes_of_a_token_follow_the_layers(plan, model, flags, size):
    assert plan(model, flags)["kv_bytes_per_token"] == size


@pytest.mark.parametrize(("changes", "context"), [
    pytest.param({}, 32768, id="plain"),
    pytest.param({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 32768, id="already-scaled"),
    pytest.param({"rope_scaling": {"type": "linear", "factor": 2.0}}, 65536, id="linear"),
    pytest.param({"rope_parameters": {"rope_type": "yarn", "factor": 4.0,
                                      "original_max_position_embeddings": 4096}}, 16384, id="yarn"),
])
def test_the_context_defaults_to_the_models_limit(plan, changes, context):
    assert plan(models.QWEN25_7B | changes)["max_model_len"] == context


@pytest.mark.parametrize(("model", "flags", "blocks", "block_bytes"), [
    pytest.param(models.QWQ_32B, "0.19 --max-model-len 65536", 4096, 16 * 262144, id="window-switched-off"),
    pytest.param(models.MISTRAL_7B, "0.19", 384 + 1, 16 * 131072, id="all-layers-slide"),
    pytest.param(models.MISTRAL_7B, "0.8", 2048, 16 * 131072, id="before-sliding-groups"),
    pytest.param(models.MISTRAL_7B, "0.26", 512 + 1, 16 * 131072, id="two-batches-in-flight"),
    pytest.param(models.MISTRAL_7B, "0.34", 128 + 1, 64 * 131072, id="blocks-of-64"),
    pytest.param(models.GPT_OSS_20B, "0.19 --max-model-len 8192", 512 + 137, 12 * 16 * 2048, id="gpt-oss"),
    pytest.param(models.LLAMA_4_SCOUT, "0.19 --max-model-len 32768", 2048 + 3 * 640, 12 * 16 * 4096,
                 id="chunked"),
    pytest.param(models.QWEN3_NEXT, "0.19 --max-model-len 5440", 10 + 3 * 2, 12 * 544 * 2048,
                 id="16-bit-state"),
    pytest.param(models.QWEN35_27B, "0.19 --max-model-len 7840 --no-prefix-caching", 10 + 3, 16 * 784 * 4096,
                 id="32-bit-state"),
    pytest.param(models.QWEN35_27B, "0.35 --max-model-len 8320", 10 + 3 * 3, 16 * 832 * 4096,
                 id="state-checkpoint"),
    pytest.param(models.NEMOTRON_H_56B, "0.24", 2 + 6 * 2, 10 * 4128 * 4096, id="mamba-groups-are-padded"),
])
def test_a_vllm_request_takes_the_blocks_of_its_groups(plan, model, flags, blocks, block_bytes):
    result = plan(model, f"--engine-version {flags}")
    assert result["kv_gib_per_request"] == round(blocks * block_bytes / GIB, 4)
# fmt: on


@pytest.mark.parametrize(("version", "tokens"), [("0.20.2", 10_432), ("0.21", 14_671)])
def test_the_token_count_follows_what_each_vllm_logs(plan, version, tokens):
    flags = f"--tp 2 --kv-memory-gib 2.39 --max-model-len 4096 --engine-version {version}"
    assert plan(models.GEMMA4_31B_NVFP4, flags)["kv_tokens"] == tokens


def test_sglang_gives_window_layers_a_smaller_kv_pool_and_says_it_is_unchecked(plan):
    result = plan(models.GPT_OSS_20B, "--engine sglang --kv-memory-gib 9")
    assert result["kv_tokens"] == int(9 * GIB / (12 * 2048 * 1.8))
    assert "kv_tokens" in result["estimated"]


def test_sglangs_state_slots_cap_short_requests(plan):
    short, shorter = (
        plan(models.QWEN35_27B, f"--engine sglang --kv-memory-gib 19 --max-model-len {n}")
        for n in (1024, 512)
    )
    assert short["max_concurrency"] == shorter["max_concurrency"] == 12
    assert short["kv_tokens"] == pytest.approx(10 * GIB / 65536, rel=0.02)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (models.LLAMA_8B | {"model_type": "rwkv7"}, "unknown architecture rwkv7"),
        (models.DEEPSEEK_V3 | {"model_type": "deepseek_v4"}, "unknown architecture deepseek_v4"),
        ({"architectures": ["T5ForConditionalGeneration"]}, "unknown architecture T5For"),
        ({}, "no model_type"),
        (gemma4(layer_types=["ring_attention"] * 60), "unknown layer type 'ring_attention'"),
        (gemma4(layer_types=["full_attention"]), "layer_types lists 1"),
        (gemma4(layer_types=["linear_attention"] * 60), "does not know for gemma4"),
        (models.DEEPSEEK_V32 | {"index_topk_freq": 4}, "indexers"),
        (without(models.LLAMA_8B, "num_hidden_layers"), "no positive num_hidden_layers"),
        (models.LLAMA_8B | {"num_key_value_heads": "8"}, "num_key_value_heads should be a positive"),
        (models.LLAMA_8B | {"num_hidden_layers": 10**9}, "layers cannot be right"),
        (models.LLAMA_8B | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "4-bit KV cache"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(refusal, model, cause):
    assert cause in refusal(model, "--kv-memory-gib 10")


def test_a_given_kv_memory_needs_only_the_caches_dimensions(plan, refusal):
    bare = {"model_type": "llama", "num_hidden_layers": 32, "num_key_value_heads": 8, "head_dim": 128}
    assert plan(bare, "--gpu H100 --kv-memory-gib 1")["kv_tokens"] == 8192
    assert "--weights-gib" in refusal(bare, "--gpu H100")
