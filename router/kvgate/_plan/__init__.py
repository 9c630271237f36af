"""The arithmetic behind `kvgate plan`: from a model's config and a GPU to the size of the KV cache.

`models/` reads the model. The command joins it with the operator's choices into a `Deployment`. `planner.py`
puts that through one engine's rules in `engines/`, which gives a `Plan`. If the plan does not fit,
`remedies.py` plans variations of it. `text_report.py` and `json_report.py` print the result.
"""
