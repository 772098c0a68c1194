"""Figures, DVC plots and report.html, from a model's predictions."""
