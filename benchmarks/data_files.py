"""Times reading a data set in each format, at 10,000 and 100,000 rows, with the peak memory.

Each file is validated in a process of its own, which is one pass over its rows.
"""

import csv
import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

FORMATS = ("jsonl", "json", "csv", "jsonl.gz", "parquet")


def generate_rows(row_count):
    for number in range(row_count):
        yield {
            "id": f"row-{number}",
            "user_input": f"Question {number}? " + "Some more words. " * 10,
            "response": f"Answer {number}. " + "A longer sentence follows. " * 20,
            "retrieved_contexts": [f"Page {page} of {number}. " * 10 for page in range(2)],
            "topic": f"topic {number % 7}",
        }


def write_files(directory, row_count):
    import pyarrow.json
    import pyarrow.parquet

    with (directory / "d.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in generate_rows(row_count))
    (directory / "d.json").write_text(json.dumps(list(generate_rows(row_count))))
    with (directory / "d.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(next(generate_rows(1))))
        writer.writeheader()
        writer.writerows(generate_rows(row_count))  # Its lists are written as pandas writes them.
    with (
        (directory / "d.jsonl").open("rb") as uncompressed,
        gzip.open(directory / "d.jsonl.gz", "wb", 1) as file,
    ):
        shutil.copyfileobj(uncompressed, file)
    pyarrow.parquet.write_table(
        pyarrow.json.read_json(directory / "d.jsonl"), directory / "d.parquet"
    )


def time_read(path):
    from ldai.batch import DataFile

    start = time.process_time()
    DataFile(path)
    print(f"{time.process_time() - start:5.2f} s", end="", flush=True)


def run_subprocess(*arguments):
    """Run this script with `arguments`, and return the process's peak memory in MB."""
    process = subprocess.Popen([sys.executable, __file__, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    return usage.ru_maxrss / 1024


def main():
    for row_count in (10_000, 100_000):
        with TemporaryDirectory() as directory:
            run_subprocess("write", directory, row_count)
            for suffix in FORMATS:
                print(f"{row_count:>7,} rows, {suffix:<9}", end="", flush=True)
                print(f", {run_subprocess('read', f'{directory}/d.{suffix}'):4.0f} MB")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", directory, row_count]:
            write_files(Path(directory), int(row_count))
        case ["read", path]:
            time_read(path)
        case _:
            main()
