"""The least that each operation can cost: the base SDK's share, or the model's delay."""

import subprocess
import sys

from harness import USER, case, flag, ld_client, microseconds

LD = ld_client({"short": flag("Hi.")})


@case
def lookup_floor():
    return microseconds(lambda: (LD.track("e", USER, "k", 1), LD.variation("short", USER, None)))


@case
def run_floor():
    return 5 * microseconds(lambda: LD.track("e", USER, {}, 1))


@case
def import_floor():
    command = [sys.executable, "-c", "import ldclient"]
    return microseconds(lambda: subprocess.run(command, check=True))
