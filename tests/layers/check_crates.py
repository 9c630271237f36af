"""Checks the layers of the Rust crates. `make lint` runs this.

    python tests/layers/check_crates.py [CRATE_FOLDER ...]     # default: the whole workspace

1. The order of the `mod` lines in lib.rs or main.rs is the order of the crate's layers: a top-level module
   imports only from those declared before it. rustfmt sorts adjacent `mod` lines, so keep a blank line
   between them.
2. No modules import each other in a circle, at any depth. A folder counts as one module to its siblings. A
   child that uses an item defined in its parent's mod.rs, while the parent imports the child, is a circle.
"""

import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

from rust_modules import Import, Module, RustPath, imports, read_crate

#: For each module, the modules that it imports from, with one import as an example.
Graph = dict[RustPath, dict[RustPath, Import]]


def problems(crate: Path) -> list[str]:
    """One message for each broken rule in the crate whose Cargo.toml is in the folder `crate`."""
    root_files = [file for file in (crate / "src/lib.rs", crate / "src/main.rs") if file.exists()]
    if not root_files:
        return [f"{crate} has neither src/lib.rs nor src/main.rs"]
    found: list[str] = []
    for root in map(read_crate, root_files):
        graphs = _graphs_by_parent(root)
        found += _imports_from_later_layers(root, graphs[root.path])
        for graph in graphs.values():
            found += _circles(graph)
    return found


def _graphs_by_parent(root: Module) -> dict[RustPath, Graph]:
    """For each parent module, the imports among itself and its children. A child stands for its subtree."""
    graphs: dict[RustPath, Graph] = defaultdict(lambda: defaultdict(dict))
    for each in imports(root):
        importer, imported = each.importer.path, each.imported.path
        depth = 1
        while importer[: depth + 1] == imported[: depth + 1]:
            depth += 1
        graphs[importer[:depth]][importer[: depth + 1]].setdefault(imported[: depth + 1], each)
    return graphs


def _imports_from_later_layers(root: Module, graph: Graph) -> Iterator[str]:
    layers = [child.path for child in root.children.values()]
    for index, layer in enumerate(layers):
        for later in layers[index + 1 :]:
            if example := graph.get(layer, {}).get(later):
                yield (
                    f"{root.file} declares `{layer[-1]}` before `{later[-1]}`, so it may not import from it:"
                    f"\n  {_describe(example)}"
                )


def _circles(graph: Graph) -> Iterator[str]:
    remaining = {importer: dict(imported) for importer, imported in graph.items()}
    while True:
        try:
            TopologicalSorter(remaining).prepare()
            return
        except CycleError as error:
            # graphlib lists each module before its importer, and repeats the first at the end.
            circle: list[RustPath] = error.args[1][::-1]
        # The circle's imports are removed, so that the next search finds another.
        examples = [remaining[importer].pop(imported) for importer, imported in pairwise(circle)]
        names = " -> ".join("::".join(path) for path in circle)
        yield "\n  ".join([f"An import circle, {names}:", *map(_describe, examples)])


def _describe(each: Import) -> str:
    return f"{each.importer.file} uses `{'::'.join(each.path)}`, from {each.imported.file}"


def _workspace_crates() -> list[Path]:
    workspace = Path(__file__).parents[2]
    members = tomllib.loads((workspace / "Cargo.toml").read_text())["workspace"]["members"]
    return [workspace / member for member in members]


def main(folders: list[str]) -> int:
    crates = [Path(folder) for folder in folders] or _workspace_crates()
    found = [problem for crate in crates for problem in problems(crate)]
    print(*found, f"Rust layers: {len(found)} problems in {len(crates)} crates.", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
