"""Termination and suspension of hidden instances, and the end of a run."""

from copy import replace

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, StashState
from claude_restarter.claude.stops import StopCause, StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.claude.turn import LastTurn
from claude_restarter.policy.observation import (
    BackendKind,
    Instance,
    TerminalState,
)
from claude_restarter.policy.reasons import Event, LogEvent, Reason
from claude_restarter.policy.state import (
    StopMonitoring,
    Terminate,
)
from support.model import DRAFT, Model, build_superseded_model

HOUR = 3600


def build_detached_model():
    model = Model()
    model.terminal = TerminalState.NONE
    return model


@pytest.mark.parametrize("backend_kind", [BackendKind.PRIVATE_PANE, BackendKind.USER_PANE])
def test_hidden_duplicate_closes_menu_and_terminates(backend_kind):
    model = build_superseded_model(backend_kind=backend_kind, has_menu=True)
    model.run_for(60)
    assert (model.actions, model.final_action, model.events) == ([Key.CLOSE_DIALOG], Terminate(), [Event.WAITING])


@pytest.mark.parametrize("prompt_source", [{"has_queued_prompt": True}, {"scheduled_until": 1e9}])
def test_hidden_duplicate_keeps_menu_open_if_closing_would_release_prompt(prompt_source):
    model = build_superseded_model(has_menu=True)
    model.observation_fields = prompt_source
    model.run_for(2 * HOUR)
    assert (model.action_log, model.final_action) == ([], None)


def test_hidden_duplicate_with_draft_survives_and_sends_only_when_attached():
    model = build_superseded_model()
    model.type_text(DRAFT)
    model.auto_continue = AutoContinueState.COUNTING
    model.run_for(60)
    assert (model.auto_continue, model.text) == (AutoContinueState.CANCELLED, DRAFT)
    model.peers = ()
    model.run_for(48 * HOUR, poll_seconds=600)
    assert (model.submit_times, model.final_action, model.status.reason) == ([], None, Reason.SUPERSEDED)
    model.terminal = TerminalState.ATTACHED
    model.run_for(60)
    assert len(model.accepted) == 1


@pytest.mark.parametrize(
    ("change", "is_suspended"),
    [
        ({}, True),
        ({"observation_fields": {}}, False),
        ({"peers": ()}, False),
        ({"terminal": TerminalState.ATTACHED}, False),
        ({"turn": TurnState.WORKING}, False),
        ({"text": ""}, False),
    ],
)
def test_hidden_duplicate_with_draft_and_schedule_is_suspended(change, is_suspended):
    model = build_superseded_model()
    vars(model).update({"text": DRAFT, "observation_fields": {"scheduled_until": 1e9}} | change)
    model.run_for(60)
    assert (model.is_foreground, model.log_events.count(LogEvent.SUSPENDED)) == (not is_suspended, is_suspended)


@pytest.mark.parametrize("terminal", [TerminalState.NONE, TerminalState.ATTACHED])
@pytest.mark.parametrize("focus", [Focus.SHELL_MODE, Focus.UNKNOWN])
def test_hidden_duplicate_with_unstoppable_countdown_is_suspended(focus, terminal):
    model = build_superseded_model(terminal)
    model.update_screen(focus=focus)
    model.auto_continue = AutoContinueState.COUNTING
    model.run_for(60)
    assert (model.action_log, model.is_foreground) == ([], terminal is TerminalState.ATTACHED)


@pytest.mark.parametrize("peers", [(), (Instance(is_visible=False),), (Instance(is_visible=True),)])
def test_outdated_instance_with_schedule_terminates_only_if_reopened(peers):
    model = build_detached_model()
    model.turn, model.peers, model.observation_fields = TurnState.ELSEWHERE, peers, {"scheduled_until": 1e9}
    model.run_for(50 * HOUR, poll_seconds=HOUR)
    assert bool(model.final_action) is any(peer.is_visible for peer in peers)


def test_system_suspend_does_not_count_as_idle_time():
    model = build_detached_model()
    model.run_for(20 * HOUR, poll_seconds=600)
    model.jump_clock(50 * HOUR)
    model.run_for(4 * HOUR - 60, poll_seconds=600)
    assert not model.final_action
    model.run_for(120)
    assert (model.final_action, model.log_events) == (Terminate(), [LogEvent.ENDED_IDLE])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.type_text(DRAFT),
        lambda model: model.update_screen(stash=StashState.USED),
        lambda model: model.update_screen(focus=Focus.PERMISSION),
        lambda model: model.update_screen(has_background_task=True),
        lambda model: model.observation_fields.update(scheduled_until=1e9),
        lambda model: model.add_stop(resets_in=100 * HOUR),
        lambda model: vars(model).update(turn=TurnState.WORKING),
        lambda model: vars(model).update(terminal=TerminalState.ATTACHED),
        lambda model: vars(model).update(backend_kind=BackendKind.USER_PANE),
        lambda model: vars(model).update(is_foreground=False),
        lambda model: vars(model).update(config=replace(model.config, detached_idle_hours=0)),
    ],
)
def test_instance_with_user_state_or_pending_work_is_not_terminated(change):
    model = build_detached_model()
    change(model)
    model.run_for(50 * HOUR, poll_seconds=HOUR)
    assert not model.final_action


@pytest.mark.parametrize(
    ("terminal", "has_transcript", "is_terminated"),
    [(TerminalState.NONE, False, True), (TerminalState.NONE, True, False), (TerminalState.DETACHED, False, False)],
)
def test_unused_session_terminates_when_terminal_closes(terminal, has_transcript, is_terminated):
    model = Model()
    model.snapshot_fields["has_transcript"] = has_transcript
    model.update_screen(turn=LastTurn(is_visible=True, is_cleared=True))
    model.run_step()
    model.snapshot_fields, model.terminal = {}, terminal
    model.run_for(10)
    assert bool(model.final_action) is is_terminated


@pytest.mark.parametrize(
    ("cause", "events"), [(StopCause.UNKNOWN_ERROR, [Event.NEEDS_USER]), (StopCause.LOGGED_OUT, [])]
)
def test_run_fails_fast_on_non_retryable_stop_and_notifies_of_unknown_error(cause, events):
    model = Model(backend_kind=BackendKind.RUN)
    model.add_stop(StopKind.NEEDS_USER, cause=cause)
    assert (model.run_step(), model.events) == (StopMonitoring(), events)
