"""Finding a model's config and the size of its weights in a folder."""

import json

import plan_models as models
import pytest

GIB = 1 << 30


def weights(plan, model):
    return plan(model, "--gpu H100")["memory_gib"]["weights"]


def test_a_folder_without_a_usable_config_is_refused(refusal, tmp_path):
    assert "has no config.json" in refusal(tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "not valid JSON" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "size", "loaded"),
    [("bfloat16", 16 * GIB, 16), ("float32", 30 * GIB, 15), (None, 30 * GIB, 15), ("bfloat16", 134, 14.96)],
    ids=["as-stored", "float32", "undeclared-float32", "lfs-pointer"],
)
def test_weights_come_from_the_files_in_a_folder(plan, folder, dtype, size, loaded):
    local = folder(models.LLAMA_8B | {"torch_dtype": dtype})
    with (local / "model.safetensors").open("wb") as sparse:
        sparse.truncate(size)
    assert weights(plan, local) == pytest.approx(loaded, abs=0.01)


def test_the_index_gives_the_size_of_shards_that_are_absent(plan, folder):
    local = folder(models.LLAMA_8B)
    (local / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 5 * GIB}}))
    assert weights(plan, local) == 5
