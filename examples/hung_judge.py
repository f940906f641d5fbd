"""One judge hangs. The others keep their scores, and the process still exits at once."""

import math

from ldai import Evaluator
from ldai.testing import Delayed, Kit, ScriptedRunner, judge_flag

replies = {"accuracy": 0.9, "tone": Delayed(math.inf), "brevity": 0.6}
flags = {key: judge_flag(metric_key=f"$ld:ai:judge:{key}") for key in replies}
kit = Kit(flags, runner_factory=lambda config: ScriptedRunner(replies[config.key]))

evaluator = Evaluator([kit.ai.create_judge(key, kit.context) for key in replies], timeout=3)
for result in evaluator.evaluate("When can I get a refund?", "Within 30 days."):
    print(result.judge_config_key, result.score if result.success else result.error_message)
