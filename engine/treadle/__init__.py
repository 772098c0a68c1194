"""Treadle's loop engine."""
