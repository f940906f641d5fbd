"""Loads the named modules of cases, and answers the driver."""

import sys
from importlib import import_module

from harness import serve

for name in sys.argv[1:]:
    import_module(name)
serve()
