"""One owner for each conversation."""

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import StashState
from claude_restarter.claude.stops import StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.policy.observation import (
    BackendKind,
    Request,
    TerminalState,
)
from claude_restarter.policy.reasons import Event, LogEvent, Reason, SessionState
from claude_restarter.policy.state import (
    Cancelled,
    Scheduled,
    Sent,
    Standby,
)
from support.model import DRAFT, Model, add_peer, build_superseded_model

HOUR = 3600


@pytest.mark.parametrize(
    ("terminal", "peer_fields", "should_send"),
    [
        (TerminalState.ATTACHED, {"used_at": 1}, True),
        (TerminalState.ATTACHED, {}, False),
        (TerminalState.ATTACHED, {"is_visible": False}, True),
        (TerminalState.NONE, {"used_at": 1}, False),
        (TerminalState.NONE, {"is_visible": False}, False),
        (TerminalState.NONE, {"is_visible": False, "used_at": 1}, True),
        (TerminalState.ATTACHED, {"is_visible": False, "is_working": True, "pending_resume": None}, False),
        (TerminalState.ATTACHED, {"is_visible": False, "stage": Sent(0)}, False),
        (TerminalState.NONE, {"stage": Standby(Reason.SUPERSEDED)}, True),
        (TerminalState.NONE, {"stage": Cancelled(Reason.CANCELLED)}, False),
        (TerminalState.NONE, {"pending_resume": None}, True),
        (TerminalState.NONE, {"pending_resume": None, "session_id": None}, False),
        (TerminalState.NONE, {"pending_resume": None, "session_id": None, "is_outdated": True}, True),
    ],
)
def test_only_preferred_instance_sends(terminal, peer_fields, should_send):
    model = build_superseded_model(terminal)
    add_peer(model, **peer_fields)
    model.run_for(2 * HOUR)
    model.run_step(Request.NOW)
    model.run_for(10)
    assert len(model.submit_times) == should_send


def test_visible_instance_survives_and_keeps_peer_cancel():
    model = build_superseded_model(TerminalState.ATTACHED, has_menu=True)
    model.run_for(60)
    add_peer(model, Cancelled(Reason.CANCELLED))
    model.run_for(60)
    model.peers = ()
    model.run_for(2 * HOUR)
    assert (model.action_log, model.final_action, model.status.state) == ([], None, SessionState.CANCELLED)


@pytest.mark.parametrize(
    ("backend_kind", "peer_fields"),
    [(BackendKind.RUN, {}), (BackendKind.PRIVATE_PANE, {"session_id": None, "pending_resume": None})],
)
def test_standby_instance_resumes_after_non_superseding_peer_exits(backend_kind, peer_fields):
    model = build_superseded_model(backend_kind=backend_kind)
    add_peer(model, **peer_fields)
    model.run_for(HOUR - 100)
    assert (model.status.reason, model.events) == (Reason.OPEN_ELSEWHERE, [Event.WAITING])
    model.run_for(HOUR)
    model.peers = ()
    model.run_for(60)
    assert model.events[:3] == [Event.WAITING, Event.NEEDS_USER, Event.RESUMED]


def test_pending_resume_ends_when_conversation_continues_elsewhere():
    model = build_superseded_model(TerminalState.ATTACHED)
    model.peers, model.turn, model.auto_continue = (), TurnState.ELSEWHERE, AutoContinueState.COUNTING
    model.run_for(2 * HOUR)
    assert (model.actions, model.state.pending_resume, model.final_action) == ([Key.STOP_COUNTDOWN], None, None)
    model.terminal = TerminalState.NONE
    model.run_for(10)
    assert model.log_events[-1] is LogEvent.ENDED_SUPERSEDED


@pytest.mark.parametrize(("stage", "accepted"), [(Scheduled(), 1), (Cancelled(Reason.CANCELLED), 0), (None, 0)])
def test_new_instance_inherits_peer_resume_stage(stage, accepted):
    model = Model()
    model.add_stop(StopKind.ERROR)
    model.snapshot_fields["is_stop_inherited"] = True
    model.run_step()
    if stage:
        add_peer(model, stage, is_visible=False)
    model.run_for(HOUR)
    assert len(model.accepted) == accepted


@pytest.mark.parametrize("peer_stage", [Scheduled(), Standby(Reason.OPEN_ELSEWHERE), "exited"])
def test_countdown_stopped_by_peer_is_not_user_cancel(peer_stage):
    model = Model()
    model.add_stop()
    vars(model).update(countdown_stopped_at=model.now) if peer_stage == "exited" else add_peer(
        model, peer_stage, is_visible=False
    )
    model.run_for(10)
    model.auto_continue = AutoContinueState.CANCELLED
    model.run_for(2 * HOUR)
    assert len(model.accepted) == 1


@pytest.mark.parametrize("is_vim_insert", [False, True])
@pytest.mark.parametrize("stash_state", [StashState.FREE, StashState.HIDDEN])
@pytest.mark.parametrize("stash", [None, "FWRD"])
def test_hidden_countdown_is_stopped_under_any_draft(stash, stash_state, is_vim_insert):
    model = build_superseded_model()
    model.type_text(DRAFT)
    model.update_screen(stash=stash_state, is_vim_insert=is_vim_insert)
    model.stash, model.auto_continue = stash, AutoContinueState.COUNTING
    model.run_for(60)
    assert (model.auto_continue, model.text, model.stash, model.final_action) == (
        AutoContinueState.CANCELLED,
        DRAFT,
        stash,
        None,
    )
    assert model.actions.count(Key.CLOSE_LIST) == (stash_state is StashState.HIDDEN) * (1 + is_vim_insert)


def test_stash_hint_does_not_prove_completion_list_is_closed():
    model = build_superseded_model()
    model.type_text(DRAFT)
    model.update_screen(stash=StashState.USED, may_show_completions=True)
    model.auto_continue = AutoContinueState.COUNTING
    model.run_for(60)
    assert (model.actions, model.text) == ([Key.CLOSE_LIST, Key.STOP_COUNTDOWN_UNDER_DRAFT], DRAFT)


@pytest.mark.parametrize("stash_state", [StashState.USED, StashState.HIDDEN])
def test_visible_countdown_under_unstashable_draft_needs_user(stash_state):
    model = build_superseded_model(TerminalState.ATTACHED)
    model.type_text(DRAFT)
    model.update_screen(stash=stash_state)
    model.auto_continue = AutoContinueState.COUNTING
    model.run_for(60)
    assert (model.action_log, model.status.reason, model.events[-1]) == ([], Reason.COUNTDOWN_RUNNING, Event.NEEDS_USER)
