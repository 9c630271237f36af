"""Writes the results as JSON, as Markdown with its plots, and as one HTML file that needs nothing else."""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from loadtest.bench.l4.results import Results
from loadtest.bench.l4.sections import Section, sections
from loadtest.harness.tables import table

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
table { display: block; overflow-x: auto; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: left; }
img { max-width: 100%; margin-top: 1rem; }
"""


def write(results: Results, folder: Path) -> str:
    """Returns the Markdown."""
    # First, so that a fault in a plot cannot lose the measurements.
    (folder / "l4.json").write_text(json.dumps(results.to_json(), indent=2) + "\n")
    parts = sections(results)
    for part in parts:
        for name, image in part.plots.items():
            (folder / name).write_bytes(image)
    title = "The L4 benchmark" + (", on simulated replicas" if results.simulated else "")
    markdown = "\n\n".join(_markdown(title, parts)) + "\n"
    (folder / "l4.md").write_text(markdown, encoding="utf-8")
    (folder / "l4.html").write_text("\n".join(_html(title, parts)) + "\n", encoding="utf-8")
    return markdown


def _markdown(title: str, parts: list[Section]) -> Iterator[str]:
    yield f"# {title}"
    for part in parts:
        yield f"## {part.title}"
        yield from part.paragraphs
        if part.rows:
            yield table(part.rows, padded=True)
        yield from (f"![{part.title}]({name})" for name in part.plots)


def _html(title: str, parts: list[Section]) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width">'
    yield f"{_each('title', [title])}<style>{_STYLE}</style>{_each('h1', [title])}"
    for part in parts:
        yield _each("h2", [part.title]) + _each("p", part.paragraphs)
        if part.rows:
            rows = [_each("th", part.rows[0]), *(_each("td", row.values()) for row in part.rows)]
            yield "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
        for image in part.plots.values():
            yield f'<img alt="{escape(part.title)}" src="data:image/png;base64,{b64encode(image).decode()}">'
    yield "</html>"


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
