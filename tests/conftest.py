import signal

import pytest
from hypothesis import HealthCheck, settings

from support.offline import isolate_network
from support.sandbox import Sandbox

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its children.
    # pytest-xdist workers inherit the controller's network namespace.
    config.is_network_isolated = hasattr(config, "workerinput") or isolate_network()


def pytest_report_header(config):
    if config.is_network_isolated:
        return "network: loopback only"
    return "network: NOT isolated; could not create a network namespace"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "sandbox" in item.fixturenames or item.path.parent.name == "e2e":
            item.add_marker("e2e")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"{item.nodeid} was skipped; skipped tests count as failures"
    return report


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def installed_sandbox(sandbox):
    """Return a sandbox in which `claude-restarter install` has run."""
    sandbox.run_cli("install")
    return sandbox
