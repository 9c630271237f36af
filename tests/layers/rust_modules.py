"""Reads a Rust crate's tree of modules from its source, and finds which module imports from which.

It reads tokens, not syntax, so it needs no build and also sees the paths inside macro calls. Whatever is
marked `#[cfg(test)]` is left out. A method call names no module, so it does not count as an import.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

#: The segments of a Rust path, such as ("crate", "queue", "Lane").
RustPath = tuple[str, ...]

_TOKEN = re.compile(
    r"""
    (?P<ignored>
        //[^\n]* | /\*.*?\*/                                  # comments
      | \b[bc]?r(?P<hashes>\#*)".*?"(?P=hashes)               # raw strings
      | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'             # strings and characters
    )
    | :: | \w+ | \S
    """,
    re.VERBOSE | re.DOTALL,
)
_CFG_TEST = ["#", "[", "cfg", "(", "test", ")", "]"]
_ITEM_KEYWORDS = {"const", "enum", "fn", "static", "struct", "trait", "type"}
_OPENING, _CLOSING = "([{", ")]}"


@dataclass(eq=False)
class Module:
    """One module, and the names and paths that its source holds."""

    #: From the crate's root, which is ("crate",).
    path: RustPath
    file: Path
    parent: "Module | None" = None
    #: In the order of their `mod` lines.
    children: dict[str, "Module"] = field(default_factory=dict)
    #: The types, functions and constants that it defines.
    defined: set[str] = field(default_factory=set)
    #: What each name from a `use` stands for.
    aliases: dict[str, RustPath] = field(default_factory=dict)
    #: The paths before each `::*`.
    globs: list[RustPath] = field(default_factory=list)
    #: Every path that it names, in a `use` or inline.
    paths: list[RustPath] = field(default_factory=list)

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


@dataclass(frozen=True)
class Import:
    importer: Module
    #: The module that defines the item, however many re-exports the path goes through.
    imported: Module
    #: As the importer wrote it.
    path: RustPath


def read_crate(root_file: Path) -> Module:
    """`root_file` is the crate's lib.rs or main.rs."""
    root = Module(("crate",), root_file)
    _read_module(root, _tokens(root_file), root_file.parent)
    return root


def imports(root: Module) -> Iterator[Import]:
    """Every import of one of the crate's modules by another."""
    for module in root.walk():
        for path in module.paths:
            imported = _resolve(module, path, frozenset())
            if imported is not None and imported is not module:
                yield Import(module, imported, path)


def _tokens(file: Path) -> list[str]:
    matches = _TOKEN.finditer(file.read_text(encoding="utf-8"))
    return [match[0] for match in matches if not match["ignored"]]


def _read_module(module: Module, tokens: list[str], folder: Path) -> None:
    """Fills `module` from its tokens. The files of its children are in `folder`."""
    at = depth = 0
    while at < len(tokens):
        token, following = tokens[at], tokens[at + 1 : at + 2]
        if tokens[at : at + len(_CFG_TEST)] == _CFG_TEST:
            at = _end_of_item(tokens, at + len(_CFG_TEST))
        elif token == "pub" and following == ["("]:
            at = _end_of_group(tokens, at + 1)
        elif token == "mod":
            at = _read_child(module, tokens, at, folder)
        elif token == "use" and following != ["<"]:
            at = _read_use(module, tokens, at + 1, ())
        elif token.isidentifier() and following == ["::"]:
            path, at = _read_path(tokens, at)
            module.paths.append(path)
        else:
            if token in _ITEM_KEYWORDS and depth == 0:
                module.defined.update(following)
            depth += (token in _OPENING) - (token in _CLOSING)
            at += 1


def _read_child(parent: Module, tokens: list[str], at: int, folder: Path) -> int:
    """Reads the `mod` item at `at`, and returns the position after it."""
    name, end = tokens[at + 1], _end_of_item(tokens, at)
    if tokens[at + 2] == "{":
        file, body = parent.file, tokens[at + 3 : end - 1]
    else:
        file = folder / f"{name}.rs"
        if not file.exists():
            file = folder / name / "mod.rs"
        body = _tokens(file)
    child = parent.children[name] = Module((*parent.path, name), file, parent)
    _read_module(child, body, folder / name)
    return end


def _read_use(module: Module, tokens: list[str], at: int, prefix: RustPath) -> int:
    """Reads one branch of a `use`, with its nested groups, and returns the position after it."""
    segments, at = _read_path(tokens, at)
    path = prefix + segments
    if tokens[at] == "::":
        at += 1
    if tokens[at] == "{":
        at += 1
        while tokens[at] != "}":
            at = at + 1 if tokens[at] == "," else _read_use(module, tokens, at, path)
        return at + 1
    if path[-1] == "self":
        path = path[:-1]
    module.paths.append(path)
    if tokens[at] == "*":
        module.globs.append(path)
        return at + 1
    if tokens[at] == "as":
        module.aliases[tokens[at + 1]] = path
        return at + 2
    module.aliases[path[-1]] = path
    return at


def _read_path(tokens: list[str], at: int) -> tuple[RustPath, int]:
    """The names joined by `::` that start at `at`, and the position after them."""
    segments: list[str] = []
    if tokens[at] == "::":
        # A leading `::` names another crate. No module has an empty name, so the path will not resolve.
        segments.append("")
    elif tokens[at].isidentifier():
        segments.append(tokens[at])
        at += 1
    while tokens[at : at + 1] == ["::"] and tokens[at + 1].isidentifier():
        segments.append(tokens[at + 1])
        at += 2
    return tuple(segments), at


def _end_of_group(tokens: list[str], at: int) -> int:
    """The position after the bracket that closes the one at `at`."""
    depth = 0
    for position in range(at, len(tokens)):
        depth += (tokens[position] in _OPENING) - (tokens[position] in _CLOSING)
        if depth == 0:
            return position + 1
    raise ValueError(f"a bracket is never closed: {' '.join(tokens[at : at + 10])}")


def _end_of_item(tokens: list[str], at: int) -> int:
    """The position after the item at `at`: after its `;` or its block, or at the end of what encloses it."""
    while at < len(tokens) and tokens[at] not in _CLOSING:
        if tokens[at] == ";":
            return at + 1
        if tokens[at] == "{":
            return _end_of_group(tokens, at)
        at = _end_of_group(tokens, at) if tokens[at] in _OPENING else at + 1
    return at


def _resolve(start: Module, path: RustPath, followed: frozenset[tuple[Module, str]]) -> Module | None:
    """The module that `path` names or that defines its item. None if that is outside the crate.

    `followed` holds the aliases on the way here, since one can lead to itself, as in `use log::log`.
    """
    module = start
    for index, name in enumerate(path):
        if name == "crate":
            while module.parent:
                module = module.parent
        elif name == "super" and module.parent:
            module = module.parent
        elif name in module.children:
            module = module.children[name]
        elif name != "self":
            if (module, name) in followed:
                return None
            onward = _onward_path(module, name, followed | {(module, name)})
            if onward is None:
                return module if index > 0 else None
            return _resolve(module, onward + path[index + 1 :], followed | {(module, name)})
    return module


def _onward_path(module: Module, name: str, followed: frozenset[tuple[Module, str]]) -> RustPath | None:
    """Where `module` has `name` from, if it has it from a `use`."""
    if name in module.aliases:
        return module.aliases[name]
    if name not in module.defined:
        for glob in module.globs:
            source = _resolve(module, glob, followed)
            if source and name in {*source.defined, *source.aliases, *source.children}:
                return (*source.path, name)
    return None
