"""The GPUs that `plan --gpu` knows by name."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kvgate._plan.units import GIB
from kvgate._support.errors import UserError


class _Product(NamedTuple):
    name: str
    #: The size on the box.
    nominal_gb: int
    #: What CUDA reports, which is what engines take a fraction of. Drivers and ECC settings move it by a few
    #: tenths.
    usable_gib: float


_PRODUCTS = (
    _Product("T4", 16, 14.6),
    _Product("V100", 16, 15.8),
    _Product("V100", 32, 31.7),
    _Product("A10", 24, 22.1),
    _Product("A10G", 24, 22.1),
    _Product("A40", 48, 44.4),
    _Product("L4", 24, 22.0),
    _Product("L20", 48, 44.5),
    _Product("L40", 48, 44.4),
    _Product("L40S", 48, 44.4),
    _Product("A100", 40, 39.5),
    _Product("A100", 80, 79.2),
    _Product("H100", 80, 79.19),
    _Product("H100 NVL", 94, 93.1),
    _Product("H800", 80, 79.19),
    _Product("H20", 96, 95.0),
    _Product("H200", 141, 139.8),
    _Product("B200", 180, 178.4),
    _Product("B300", 288, 267.7),
    _Product("RTX 3060", 12, 11.6),
    _Product("RTX 3090", 24, 23.6),
    _Product("RTX 4070", 12, 11.6),
    _Product("RTX 4080", 16, 15.6),
    _Product("RTX 4090", 24, 23.5),
    _Product("RTX 5070", 12, 11.5),
    _Product("RTX 5080", 16, 15.5),
    _Product("RTX 5090", 32, 31.4),
    _Product("RTX A6000", 48, 47.4),
    _Product("RTX 6000 Ada", 48, 47.4),
    _Product("RTX PRO 6000", 96, 95.0),
)
#: These are joined by NVSwitch, except in their PCIe form.
_NVSWITCH_PRODUCTS = {"H100", "H800", "H20", "H200", "B200", "B300"}
#: The parts of a name that do not tell one product from another.
_IGNORED_WORDS = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm\de?|pcie|generation|[\s_-]")
_SIZE = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?) ?gi?b?(?![a-z])")
_MAX_GPU_GIB = 10_000


@dataclass(frozen=True)
class Gpu:
    name: str
    #: Usable bytes.
    memory: int
    #: Whether NVSwitch joins it to other GPUs, for which NCCL takes large buffers.
    nvswitch: bool = False
    #: Whether the operator gave its size, in place of a name.
    is_size_given: bool = False


def find_gpu(text: str) -> Gpu:
    """Takes a name as people or `nvidia-smi` write it, or a size such as `24GB`."""
    name, size_gb = _split_name_and_size(text)
    if not name and size_gb and 1 <= size_gb < _MAX_GPU_GIB:
        return Gpu(f"{size_gb:g} GiB GPU", int(size_gb * GIB), is_size_given=True)
    variants = [product for product in _PRODUCTS if _IGNORED_WORDS.sub("", product.name.lower()) == name]
    matches = [product for product in variants if size_gb in (None, product.nominal_gb)]
    if len(matches) > 1:
        choices = " or ".join(f"{product.name}-{product.nominal_gb}GB" for product in matches)
        raise UserError(f"--gpu {text}: say which, {choices}.")
    if not matches:
        known = ", ".join(dict.fromkeys(product.name for product in _PRODUCTS))
        raise UserError(
            f"unknown GPU {text!r}. Give its memory instead, such as --gpu 24GB, or one of: {known}."
        )
    (product,) = matches
    return Gpu(
        f"{product.name} {product.nominal_gb}GB" if len(variants) > 1 else product.name,
        int(product.usable_gib * GIB),
        nvswitch=product.name in _NVSWITCH_PRODUCTS and "pcie" not in text.lower(),
    )


def _split_name_and_size(text: str) -> tuple[str, float | None]:
    text = text.lower().strip()
    # A bare number of up to three digits is a size. A longer one is a name, such as 4090.
    if re.fullmatch(r"\d{1,3}(\.\d+)?", text):
        return "", float(text)
    size = _SIZE.search(text)
    if size is None:
        return _IGNORED_WORDS.sub("", text), None
    return _IGNORED_WORDS.sub("", text.replace(size[0], "")), float(size[1])
