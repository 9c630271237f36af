"""How each engine divides a GPU's memory and lays out its KV cache, one file for each engine.

`rules.py` says what such a file must provide, and `registry.py` lists them.
"""
