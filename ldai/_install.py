"""Importing this raises if another package has damaged ldai's files.

LaunchDarkly's own SDK also installs a package named `ldai`, and pip lets it overwrite this one's
`__init__.py`, or delete it when it is uninstalled. So each public module that remains, and that
could be the first to fail, imports this before anything else.
"""

import sys

REPAIR_STEPS = (
    "To repair ldai, run: pip uninstall -y launchdarkly-server-sdk-ai (and its provider packages, "
    "such as launchdarkly-server-sdk-ai-openai; ldai.providers replaces them). Then, in a clone of "
    "ldai, run: pip install --force-reinstall --no-deps . (or give ldai's git URL for the dot)"
)

_package = vars(sys.modules["ldai"])
if "_OFFICIAL_SDK_NAMES" not in _package:
    _cause = (
        "Installing it has overwritten"
        if _package.get("__file__")
        else "Uninstalling it has deleted"
    )
    raise ImportError(
        "launchdarkly-server-sdk-ai and ldai-sdk both import as 'ldai', so they cannot share an "
        f"environment. {_cause} some of ldai's files. {REPAIR_STEPS}"
    )
