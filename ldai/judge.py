"""The import path of `Judge` in LaunchDarkly's SDK."""

from ldai._judges.judge import Judge as Judge
