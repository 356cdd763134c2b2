"""Attention whose cost follows each sequence's own length."""
