"""Small helpers that every other package may use. They know nothing of the gateway."""
