"""The engines that doctor knows, and the look-ups that go through all of them."""

from collections.abc import Collection, Mapping
from typing import Any

from kvgate._doctor.engines.llama import LLAMA_TRAITS
from kvgate._doctor.engines.settings import as_name
from kvgate._doctor.engines.sglang import SGLANG_TRAITS
from kvgate._doctor.engines.traits import EngineTraits
from kvgate._doctor.engines.vllm import VLLM_TRAITS
from kvgate._doctor.setup import Setup
from kvgate._engines.facts import UNKNOWN_ENGINE
from kvgate._engines.parsing import as_count

ENGINES = (VLLM_TRAITS, SGLANG_TRAITS, LLAMA_TRAITS)
CACHE_LIMITS = [
    limit for engine in ENGINES if engine.tuning for limit in engine.tuning.command_line.cache_limits
]
_SETTINGS = {name: setting for engine in ENGINES for name, setting in engine.settings.items()}
#: The plain name `model` comes last, since an engine that has another name may leave it at its default.
_MODEL_SETTINGS = [*(name for engine in ENGINES for name in engine.model_settings), "model"]


def traits_of(name: str) -> EngineTraits:
    return next((engine for engine in ENGINES if engine.name == name), EngineTraits(name))


def author_of_log(marked: Collection[str]) -> str:
    """The engine that wrote a log, given the names of all whose marks are in it."""
    imitated = {name for engine in ENGINES if engine.name in marked for name in engine.may_log_like}
    authors = [engine.name for engine in ENGINES if engine.name in marked and engine.name not in imitated]
    return authors[0] if authors else UNKNOWN_ENGINE


def learn_settings(setup: Setup, values: Mapping[str, Any]) -> None:
    """Copies into `setup` the settings in `values`, which may be under any engine's names."""
    for name, setting in _SETTINGS.items():
        if name in values and (value := setting.parse(values[name])) is not None:
            setattr(setup, setting.field, value)
    for name in _MODEL_SETTINGS:
        setup.model = setup.model or as_name(values.get(name))
    setup.version = setup.version or as_name(values.get("version"))
    for limit in CACHE_LIMITS:
        if size := as_count(values.get(limit.setting)):
            setup.cache_limits[limit.setting] = size
