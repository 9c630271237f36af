"""`kvgate doctor`: what an engine is short of, and which flag to change.

`logs/` works that out from a log, and `live/` by sending load to a running replica. Both give a `Diagnosis`,
from which `remedies.py` chooses changes, `report.py` prints a verdict and `profile.py` saves a profile.
All that is particular to one engine is in `engines/`.
"""
