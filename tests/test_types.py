from tests.support.helpers import run_python


def test_user_code_type_checks():
    assert "Success" in run_python("-m", "mypy", "tests/typed_usage.py", timeout=110)
