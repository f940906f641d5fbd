"""Sends a run's judge calls through the vendors' batch APIs."""
