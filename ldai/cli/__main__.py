"""The entry point of a process that runs only the `ldai` command."""

import sys

from ldai.cli import main
from ldai.cli._process import tune_collector


def run_process() -> None:
    """Run `main` with process-wide settings, which a program that calls it must not get."""
    # Judged text must not raise UnicodeEncodeError on a terminal with a narrow encoding.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with tune_collector(pause=sys.argv[1:2] == ["eval"]):
        main()


if __name__ == "__main__":
    if "ldai.cli" in sys.orig_argv:
        run_process()
    else:  # Another program is running this module, through runpy or IPython's %run.
        main()
