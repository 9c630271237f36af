"""What doctor knows of llama-server."""

from kvgate._doctor.engines.traits import EngineTraits
from kvgate._doctor.findings import Remedy
from kvgate._doctor.log_patterns import COUNT, LogPatterns, Step
from kvgate._engines.llama import NAME

LLAMA_TRAITS = EngineTraits(
    NAME,
    log=LogPatterns(
        marks=(r"llama_context: ", r"new slot, n_ctx", r"ggml_"),
        figures=(rf"new slot, n_ctx = (?P<context>{COUNT})",),
        steps={r"new slot, n_ctx": Step.READY},
        aborts=(r"Context size has been exceeded",),
    ),
    needs_ignore_eos=True,
    small_cache_remedy=Remedy(
        "Enlarge the KV pool, or run fewer requests at once.", ("--ctx-size TOKENS", "--parallel N")
    ),
)
