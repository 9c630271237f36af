"""`kvgate doctor URL`: diagnoses a running replica by sending it three stages of load."""
