import importlib
import inspect

import pytest

MODULES = [
    "ldai",
    "ldai.batch",
    "ldai.checks",
    "ldai.journal",
    "ldai.otel",
    "ldai.providers",
    "ldai.providers.local",
    "ldai.rubrics",
    "ldai.testing",
    "ldai.tracker",
]


def list_public_callables(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value):
            for member_name, member in inspect.getmembers(value, inspect.isfunction):
                is_public = member_name == "__init__" or not member_name.startswith("_")
                if is_public and member.__module__.startswith("ldai"):
                    yield f"{name}.{member_name}", member


@pytest.mark.parametrize("module_name", MODULES)
def test_public_signatures_can_be_inspected(module_name):
    """Mocks and dependency injection evaluate annotations, so each name in one must resolve."""
    errors = {}
    for name, function in list_public_callables(module_name):
        try:
            inspect.signature(function)
        except NameError as error:
            errors[name] = str(error)
    assert errors == {}


@pytest.mark.parametrize("module_name", MODULES)
def test_public_methods_have_docstrings(module_name):
    callables = list_public_callables(module_name)
    assert [name for name, function in callables if not inspect.getdoc(function)] == []
