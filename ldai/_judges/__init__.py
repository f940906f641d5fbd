"""The criteria that ask a model."""
