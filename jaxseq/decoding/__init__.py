"""Greedy, sampled and beam search over a step function."""
