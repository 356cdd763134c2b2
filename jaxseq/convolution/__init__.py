"""Convolutions and pooling, whose windows never cross from one sequence into the next."""
