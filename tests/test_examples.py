from tests.support.helpers import run_python
from tests.support.vendor_replies import FakeResponse


def test_manual_flow():
    assert run_python("examples/manual_flow.py").splitlines()[-1] == "$ld:ai:judge:accuracy 0.9"


def test_custom_runners(vendor):
    printed = run_python("examples/custom_runners.py", env=vendor.env())
    assert printed.splitlines() == ["SyncRunner 0.75 0.75", "AsyncRunner 0.75 0.75"]
    assert all(
        "gpt-6-luna" in received.text and "accuracy" in received.text
        for received in vendor.requests
    )


def test_hung_judge():
    printed = run_python("examples/hung_judge.py")
    assert printed.splitlines() == ["accuracy 0.9", "tone timed out after 3 s", "brevity 0.6"]


def test_two_vendors(vendor):
    assert run_python("examples/two_vendors.py", env=vendor.env()).endswith("mean 0.75\n")
    assert {received.format for received in vendor.requests} == {"responses", "anthropic"}


def test_grade_code_change(vendor):
    calls = [("read_file", {"path": "text.py"}), ("submit_verdict", {"score": 0.9})]
    vendor.script.extend(FakeResponse(calls=[call]) for call in calls)
    printed = run_python("examples/grade_code_change.py", env=vendor.env())
    assert printed.splitlines() == ["code-review 0.9", "defined 1.0", "works 1.0"]
    assert "def slugify" in vendor.requests[1].tool_results
