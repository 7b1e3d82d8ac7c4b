"""The results of requests, and the service state."""

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.policy.observation import (
    BackendKind,
    Instance,
    Request,
    ServiceState,
)
from claude_restarter.policy.reasons import RequestResult
from claude_restarter.policy.state import (
    PasteText,
    StopMonitoring,
)
from support.model import Model

MINUTE = 60
HOUR = 3600


def test_cancel_result_reports_whether_message_was_sent(model):
    model.run_step(Request.CANCEL)
    model.add_stop(resets_in=1)
    model.run_until(PasteText)
    model.run_step(Request.CANCEL)
    model.run_for(MINUTE)
    model.run_step(Request.NOW)
    model.run_until(Key.SUBMIT)
    model.run_step(Request.CANCEL)
    accepted = RequestResult.ACCEPTED
    assert model.request_results == [RequestResult.REJECTED, accepted, accepted, RequestResult.ALREADY_SENT]


@pytest.mark.parametrize(
    ("backend_kind", "expected"),
    [(BackendKind.PRIVATE_PANE, RequestResult.STOPPING_COUNTDOWN), (BackendKind.PLUGIN, RequestResult.COUNTDOWN_RUNS)],
)
def test_cancel_result_reports_running_countdown(backend_kind, expected):
    model = Model(backend_kind=backend_kind)
    model.add_stop()
    model.auto_continue = AutoContinueState.COUNTING
    model.run_step(Request.CANCEL)
    assert model.request_results == [expected]


def test_now_is_rejected_if_peer_owns_resume(model):
    model.add_stop()
    model.peers = (Instance(is_visible=True, used_at=9),)
    model.run_step(Request.NOW)
    assert model.request_results == [RequestResult.REJECTED]


@pytest.mark.parametrize("request_kind", list(Request))
def test_unconfirmed_enter_is_reported_as_possibly_sent(model, request_kind):
    model.add_stop(resets_in=1)
    model.run_until(PasteText)
    model.start_hang()
    model.run_until(Key.SUBMIT)
    model.run_step(request_kind)
    assert model.request_results == [RequestResult.POSSIBLY_SENT]


@pytest.mark.parametrize("backend_kind", list(BackendKind))
def test_uninstall_stops_monitoring(backend_kind):
    model = Model(backend_kind=backend_kind)
    model.add_stop()
    model.run_for(60)
    model.service_state = ServiceState.UNINSTALLED
    model.run_for(2 * HOUR)
    assert (model.final_action, model.action_log) == (StopMonitoring(), [])
