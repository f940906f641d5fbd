from pathlib import Path

import pytest

from ldai.batch import Columns, DataFile


@pytest.fixture
def save(tmp_path):
    def save(content, name="d.csv"):
        path = tmp_path / name
        path.write_bytes(
            content if isinstance(content, bytes) else content.encode(errors="replace")
        )
        return path

    return save


@pytest.fixture
def open_data(save):
    def open_data(content, name="d.csv", columns=None, **options):
        return DataFile(save(content, name), columns, **options)

    return open_data


@pytest.fixture
def read(open_data):
    return lambda content, name="d.csv", **columns: list(
        open_data(content, name, Columns(**columns))
    )


@pytest.fixture
def export():
    """Open one of the small files that imitate other tools' exports."""
    directory = Path(__file__).with_name("exports")
    return lambda name, columns=None, **options: DataFile(directory / name, columns, **options)
