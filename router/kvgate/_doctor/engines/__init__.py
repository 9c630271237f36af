"""What doctor knows of each engine, one file for each: its log's messages, its settings, and how to tune it.

`traits.py` says what such a file provides, and `registry.py` lists them.
"""
