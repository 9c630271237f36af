"""What kvgate knows of each engine that it can stand in front of.

Each engine has a subpackage:

- `api.py` asks a running replica what it can hold and how busy it is. The engine's routes and metric
  names are there.
- `flags.py` spells its command line in each release, for `plan` and `doctor`. `serve` never loads it.

What only one command needs is in that command's package, again in one file for each engine: how the engine
divides GPU memory in `_plan/engines/`, and what it logs in `_doctor/engines/`.

To add an engine, write its `api.py` and list it in `detection.py`. The other files are optional.
"""
