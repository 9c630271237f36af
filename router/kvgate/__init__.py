"""An OpenAI-compatible gateway that routes by prefix and admits by KV budget."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvgate._config.settings import Settings
    from kvgate._web.app import create_app

__all__ = ["Settings", "create_app"]


def __getattr__(name: str) -> object:
    # Imported on first use: FastAPI takes a third of a second, which only `serve` has to pay.
    if name == "Settings":
        from kvgate._config.settings import Settings

        return Settings
    if name == "create_app":
        from kvgate._web.app import create_app

        return create_app
    raise AttributeError(f"module 'kvgate' has no attribute {name!r}")
