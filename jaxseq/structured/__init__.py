"""Structured prediction: conditional random fields and CTC."""
