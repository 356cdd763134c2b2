"""Recurrent cells, the engine that runs them, and stacked layers."""
