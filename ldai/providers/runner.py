"""The `Runner` protocol, at the import path that LaunchDarkly's SDK documents."""

from ldai._runners.runner import Runner

__all__ = ["Runner"]
