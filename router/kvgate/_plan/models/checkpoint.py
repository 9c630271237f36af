"""Reads a model's config and the size of its weights, from a folder or the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from kvgate._support.errors import UserError

# Older ModelOpt checkpoints declare their quantisation, FP8 KV included, only in this file.
_MODELOPT_FILE = "hf_quant_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# A clone made without Git LFS has pointers of about 130 bytes in place of the weights.
_LARGEST_POINTER = 1024


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Mapping[str, Any]
    file_bytes: int | None = None
    """The size of the weight files, where they could be seen."""


def read_checkpoint(model: str) -> Checkpoint:
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return _from_folder(model, path / "config.json")
    if os.path.isfile(path):
        if path.suffix != ".json":
            raise UserError(f"{model} is not a JSON file. Give the folder that holds config.json.")
        return _from_folder(str(path.parent), path)
    if not _HUB_NAME.fullmatch(model):
        raise UserError(f"{model!r} is neither a folder nor a Hugging Face name such as Qwen/Qwen3-8B.")
    return _from_hub(model)


def _from_folder(name: str, config_file: Path) -> Checkpoint:
    folder = config_file.parent
    try:
        if not config_file.is_file():
            raise UserError(f"{folder} has no config.json.")
        config = _parse(config_file.read_bytes(), str(config_file))
        if (modelopt := folder / _MODELOPT_FILE).is_file():
            config = _with_modelopt(config, _parse(modelopt.read_bytes(), str(modelopt)))
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
        return Checkpoint(name, config, _indexed_bytes(folder) or _weight_bytes(sizes))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from error


def _indexed_bytes(folder: Path) -> int | None:
    """The index knows the whole size even when the shards are absent or half downloaded."""
    index = folder / "model.safetensors.index.json"
    match _parse(index.read_bytes(), str(index)) if index.is_file() else None:
        case {"metadata": {"total_size": int(size)}} if size > 0:
            return size
    return None


def _from_hub(name: str) -> Checkpoint:
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    token = os.environ.get("HF_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError("HF_TOKEN holds characters that no token has.")
    headers = {"authorization": f"Bearer {token}"} if token else {}
    try:
        with httpx.Client(base_url=endpoint, headers=headers, follow_redirects=True, timeout=20) as hub:
            reply = hub.get(f"/{name}/resolve/main/config.json")
            if not reply.is_success:
                raise UserError(_refusal(name, reply, has_token=bool(token)))
            config = _parse(reply.content, f"config.json of {name}")
            sizes = _listing(hub.get(f"/api/models/{name}/tree/main"))
            if _MODELOPT_FILE in sizes:
                reply = hub.get(f"/{name}/resolve/main/{_MODELOPT_FILE}").raise_for_status()
                config = _with_modelopt(config, _parse(reply.content, f"{_MODELOPT_FILE} of {name}"))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(
            f"cannot fetch {name} from {endpoint}: {str(error) or type(error).__name__}. "
            "Check the network and HF_ENDPOINT, or give a folder with config.json."
        ) from error
    return Checkpoint(name, config, _weight_bytes(sizes))


def _refusal(name: str, reply: httpx.Response, *, has_token: bool) -> str:
    code = reply.headers.get("x-error-code")
    token = "check that HF_TOKEN has access" if has_token else "set HF_TOKEN"
    if code == "GatedRepo":
        return f"{name} is gated. Accept its licence on Hugging Face and {token}."
    if code == "EntryNotFound":
        return f"{name} has no config.json. For a GGUF file or an adapter, name the model it was made from."
    if reply.status_code == 403:
        return f"access to {name} was refused (HTTP 403). If it is gated, accept its licence and {token}."
    # The Hub answers 401 for a name that does not exist, so as not to reveal private ones.
    if reply.status_code in (401, 404):
        return f"no folder or Hugging Face model is named {name}. If it is private or gated, {token}."
    return f"Hugging Face answered HTTP {reply.status_code} for {name}. Try again, or give a folder."


def _listing(reply: httpx.Response) -> dict[str, int]:
    """Some mirrors serve files but no listing; the weights are then counted from the config."""
    try:
        return {str(file["path"]): int(file["size"]) for file in reply.json()} if reply.is_success else {}
    except (ValueError, KeyError, TypeError):
        return {}


def _weight_bytes(sizes: Mapping[str, int]) -> int | None:
    # A repository often holds the same weights in several formats, of which an engine loads one.
    for pattern in (
        r"(?!consolidated|adapter).*\.safetensors",
        r"consolidated.*\.safetensors",
        r"pytorch_model.*\.bin",
    ):
        found = [size for name, size in sizes.items() if re.fullmatch(pattern, name)]
        if found and max(found) > _LARGEST_POINTER:
            return sum(found)
    return None


def _with_modelopt(config: dict[str, Any], modelopt: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("quantization_config"):
        return config
    return config | {"quantization_config": modelopt.get("quantization")}


def _parse(text: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise UserError(f"{what} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise UserError(f"{what} is not a JSON object.")
    return value
