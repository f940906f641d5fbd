"""The import path of `Evaluator` in LaunchDarkly's SDK."""

from ldai._evaluation.evaluator import Evaluator as Evaluator
