"""Notifications of permission prompts."""

import pytest

from claude_restarter.claude.screen import Focus
from claude_restarter.claude.tracking import TurnState
from claude_restarter.policy.observation import (
    TerminalState,
)
from claude_restarter.policy.reasons import Event, Reason, SessionState

MINUTE = 60
HOUR = 3600


def open_permission_prompt(model):
    model.turn, model.snapshot_fields["status_at"] = TurnState.WORKING, model.now
    model.update_screen(focus=Focus.PERMISSION)


def test_visible_permission_prompt_notifies_once_after_five_minutes(model):
    open_permission_prompt(model)
    model.run_for(299)
    assert (model.status.state, model.status.reason, model.events) == (SessionState.NEEDS_USER, Reason.PERMISSION, [])
    model.run_for(2)
    assert model.events == [Event.NEEDS_USER]
    model.terminal = TerminalState.NONE
    model.run_for(8 * HOUR, poll_seconds=MINUTE)
    assert model.events == [Event.NEEDS_USER]


@pytest.mark.parametrize(
    "changes", [{"terminal": TerminalState.DETACHED}, {"observation_fields": {"is_window_hidden": True}}]
)
def test_each_hidden_permission_prompt_notifies_immediately(model, changes):
    vars(model).update(changes)
    for expected_count in (1, 2):
        open_permission_prompt(model)
        model.run_for(1)
        assert model.events == [Event.NEEDS_USER] * expected_count


def test_permission_prompts_answered_in_time_never_notify(model):
    for _ in range(10):
        open_permission_prompt(model)
        model.run_for(4 * MINUTE)
    assert model.events == []
