"""Keeps `python -m loadtest.l4` working. The benchmark is in `loadtest.bench.l4`."""

import runpy

if __name__ == "__main__":
    runpy.run_module("loadtest.bench.l4", run_name="__main__")
