"""Judging outside the request path: in this process's queue, or as jobs on other machines."""
