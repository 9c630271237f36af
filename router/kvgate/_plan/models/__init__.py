"""Reads a model: its checkpoint, its config, what each layer caches, and the size of its weights."""
