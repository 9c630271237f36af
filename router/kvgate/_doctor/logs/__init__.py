"""`kvgate doctor --log`: diagnoses an engine from its start-up or crash log."""
