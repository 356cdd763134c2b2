"""Norms whose statistics span tokens, and which therefore cannot go through `map`."""
