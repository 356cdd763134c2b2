"""Searches over a step function, and structured losses."""
