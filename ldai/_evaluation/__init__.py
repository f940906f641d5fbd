"""Criteria, and the Evaluator that runs them under a deadline."""
