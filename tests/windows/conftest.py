"""Fixtures for the tests that run on Windows or under Wine."""

import pytest

from windows.sandbox import WindowsSandbox


@pytest.fixture
def sandbox():
    with WindowsSandbox() as new_sandbox:
        yield new_sandbox


@pytest.fixture
def installed_sandbox(sandbox):
    sandbox.run_cli("install")
    return sandbox
