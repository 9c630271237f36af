"""The one kind of import circle that the contracts in pyproject.toml do not see."""

import graphlib

import grimp
import pytest


@pytest.mark.parametrize("package", ["kvgate", "loadtest"])
def test_no_module_imports_a_package_that_imports_it(package):
    """import-linter compares siblings only, so it misses a circle through a package's `__init__.py`."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        _, circle = error.args
        pytest.fail(f"import circle: {' -> '.join(reversed(circle))}")
