"""GPUs by name."""

import re
from dataclasses import dataclass

from kvgate._plan.units import GIB
from kvgate._support.errors import UserError

# Name, the size on the box, and the GiB that CUDA reports, which is what engines take a fraction of.
# Drivers and ECC settings move the last figure by a few tenths.
_CARDS = (
    ("T4", 16, 14.6), ("V100", 16, 15.8), ("V100", 32, 31.7), ("A10", 24, 22.1), ("A10G", 24, 22.1),
    ("A40", 48, 44.4), ("L4", 24, 22.0), ("L20", 48, 44.5), ("L40", 48, 44.4), ("L40S", 48, 44.4),
    ("A100", 40, 39.5), ("A100", 80, 79.2), ("H100", 80, 79.19), ("H100 NVL", 94, 93.1), ("H800", 80, 79.19),
    ("H20", 96, 95.0), ("H200", 141, 139.8), ("B200", 180, 178.4), ("B300", 288, 267.7),
    ("RTX 3060", 12, 11.6), ("RTX 3090", 24, 23.6), ("RTX 4070", 12, 11.6), ("RTX 4080", 16, 15.6),
    ("RTX 4090", 24, 23.5), ("RTX 5070", 12, 11.5), ("RTX 5080", 16, 15.5), ("RTX 5090", 32, 31.4),
    ("RTX A6000", 48, 47.4), ("RTX 6000 Ada", 48, 47.4), ("RTX PRO 6000", 96, 95.0),
)  # fmt: skip
_NVSWITCH = {"H100", "H800", "H20", "H200", "B200", "B300"}
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm\de?|pcie|generation|[\s_-]")
_SIZE = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?) ?gi?b?(?![a-z])")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    nvswitch: bool = False
    """Whether NCCL takes the large buffers of NVLink's in-switch reductions."""
    listed: bool = True
    """False when the user gave the size."""


def find_gpu(text: str) -> Gpu:
    """Takes a name as people or `nvidia-smi` write it, or a size such as `24GB`."""
    lowered = text.lower().strip()
    # A bare number is a size, unless it is a model number such as 4090.
    sized = _SIZE.search(lowered + "gb" if re.fullmatch(r"\d{1,3}(\.\d+)?", lowered) else lowered)
    size = float(sized[1]) if sized else None
    name = _NOISE.sub("", sized.string.replace(sized[0], "") if sized else lowered)
    if not name and size and 1 <= size < 10_000:
        return Gpu(f"{size:g} GiB GPU", int(size * GIB), listed=False)
    namesakes = [card for card in _CARDS if _NOISE.sub("", card[0].lower()) == name]
    cards = [card for card in namesakes if size in (None, card[1])]
    if len(cards) > 1:
        raise UserError(
            f"--gpu {text}: say which, " + " or ".join(f"{n}-{box}GB" for n, box, _ in cards) + "."
        )
    if not cards:
        known = ", ".join(dict.fromkeys(card[0] for card in _CARDS))
        raise UserError(
            f"unknown GPU {text!r}. Give its memory instead, such as --gpu 24GB, or one of: {known}."
        )
    found, box, usable = cards[0]
    label = f"{found} {box}GB" if len(namesakes) > 1 else found
    return Gpu(label, int(usable * GIB), nvswitch=found in _NVSWITCH and "pcie" not in lowered)
