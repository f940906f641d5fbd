"""Aligns a judge with human labels: its model, its rubric and its threshold."""
