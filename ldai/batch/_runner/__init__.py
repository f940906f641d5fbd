"""Runs a batch, and keeps what it pays for."""
