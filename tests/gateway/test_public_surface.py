"""What users may rely on. `public_surface.txt` only ever grows: a line that has been released stays true."""

import argparse
import inspect
import re
from pathlib import Path
from typing import get_args

import kvgate
from kvgate._cli.entry import COMMANDS, build_parser
from pydantic import BaseModel

PINNED = Path(__file__).with_name("public_surface.txt")
RELAY = Path(__file__).parents[2] / "rust/relay/src"


def flags():
    (commands,) = (
        a for a in build_parser(list(COMMANDS))._actions if isinstance(a, argparse._SubParsersAction)
    )
    for command, parser in commands.choices.items():
        yield f"command {command}"
        shown = [
            action for action in parser._actions if action.help != argparse.SUPPRESS and action.dest != "help"
        ]
        yield from (f"flag {command} {flag}" for action in shown for flag in action.option_strings)


def keys(model, prefix=""):
    for name, field in model.model_fields.items():
        yield f"key {prefix}{name}"
        for inner in get_args(field.annotation):
            if inspect.isclass(inner) and issubclass(inner, BaseModel):
                yield from keys(inner, f"{name}.")
            elif isinstance(inner, str):
                yield f"value {prefix}{name} {inner}"


async def surface(client):
    found = {
        *flags(),
        *keys(kvgate.Settings),
        *(f"python {name}" for name in kvgate.__all__ if getattr(kvgate, name)),
    }
    for path, methods in (await client.get("/openapi.json")).json["paths"].items():
        found |= {f"route {method.upper()} {path}" for method in methods}
    found |= {
        f"route POST {path}" for path in re.findall(r'"(/[\w/]*\w)"', (RELAY / "endpoint.rs").read_text())
    }
    found |= {
        f"header {name}"
        for name in re.findall(r'from_static\("(x-[\w-]+)"', (RELAY / "headers.rs").read_text())
    }
    for module in Path(kvgate.__file__).parent.glob("_web/*.py"):
        found |= {f"error {code}" for code in re.findall(r'ApiError\(\d+, "(\w+)"', module.read_text())}
    found |= {f"backend-field {name}" for name in (await client.state())["backends"][0]}
    text = (await client.get("/metrics")).body.decode()
    found |= {
        f"metric {name} {kind}" for name, kind in re.findall(r"# TYPE (kvgate_(?!process)\w+) (\w+)", text)
    }
    for sample in await client.samples():
        found |= {
            f"label {sample.name} {label}"
            for label in sample.labels
            if not sample.name.endswith(("_bucket", "_sum"))
        }
        found |= {f"error {sample.labels['reason']}"} if "reason" in sample.labels else set()
    return found


async def test_nothing_public_has_gone_and_nothing_is_public_by_accident(served, sim):
    client = await served(sim(), api_key="k")
    client.headers = {"x-api-key": "k"}
    await client.post()
    found, pinned = await surface(client), set(PINNED.read_text().splitlines())
    assert sorted(pinned - found) == [], "these have been released, and must keep working"
    assert sorted(found - pinned) == [], "add these to the list, if they are meant to be permanent"
