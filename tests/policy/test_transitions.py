"""Legal transitions, cancels, auto-continue, and messages that a hook blocks."""

import re
from pathlib import Path
from types import NoneType

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus
from claude_restarter.claude.tracking import TurnState
from claude_restarter.policy import transitions
from claude_restarter.policy.observation import (
    Request,
)
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import PasteText, Ready, Standby, Typing
from support.model import DRAFT, Model

MINUTE = 60
HOUR = 3600


def run_until_blocked(model):
    model.queue_messages("deploy")
    model.type_text(DRAFT)
    model.blocks_prompts = True
    while "blocked_at" not in model.snapshot_fields:
        model.run_for(0.1)


def start_countdown(**config):
    model = Model(**config)
    resets_at, model.auto_continue = model.add_stop(), AutoContinueState.COUNTING
    model.run_for(60)
    return model, resets_at


def test_escape_during_resumed_turn_cancels_resume(model):
    model.add_stop(duration=2 * HOUR)
    model.run_until(Key.SUBMIT)
    model.stop, model.turn = model.state.pending_resume.stop, TurnState.WORKING
    model.run_for(2)
    model.turn, model.text = TurnState.STOPPED, model.config.retry_message
    model.run_for(HOUR)
    assert (len(model.submit_times), model.status.reason) == (1, Reason.RESUME_INTERRUPTED)


@pytest.mark.parametrize("is_follow_up", [False, True])
def test_blocked_message_needs_user_and_is_sent_only_on_now(is_follow_up):
    model = Model()
    model.queue_messages("deploy") if is_follow_up else model.add_stop(resets_in=1)
    model.type_text(DRAFT)
    model.blocks_prompts = True
    model.run_for(24 * HOUR, poll_seconds=MINUTE)
    assert (model.status.state, model.status.reason, model.text) == (
        SessionState.NEEDS_USER,
        Reason.BLOCKED_BY_HOOK,
        DRAFT,
    )
    assert [event for event in model.events if event is not Event.WAITING] == [Event.NEEDS_USER]
    assert model.actions.count(Key.SUBMIT) == 1
    model.blocks_prompts = False
    model.run_step(Request.NOW)
    model.run_for(2 * MINUTE)
    assert (len(model.accepted), model.text) == (1, DRAFT)


def test_blocked_message_is_erased_from_draft_immediately():
    model = Model()
    run_until_blocked(model)
    model.run_for(5)
    assert model.text == DRAFT


def test_blocked_message_is_not_erased_while_user_types():
    model = Model()
    run_until_blocked(model)
    model.type_text(DRAFT)
    text = model.text
    model.run_for(20)
    assert model.text == text


def test_blocked_user_prompt_does_not_end_pending_resume(model):
    model.add_stop()
    model.run_for(MINUTE)
    model.snapshot_fields["blocked_at"] = model.now
    model.run_for(2 * HOUR)
    assert len(model.accepted) == 1


def test_auto_continue_counts_as_resume_and_later_permission_prompt_notifies():
    model, resets_at = start_countdown()
    model.run_for(resets_at + 60 - model.now)
    model.turn, model.auto_continue, model.snapshot_fields = (
        TurnState.WORKING,
        AutoContinueState.NONE,
        {"continued_at": model.now},
    )
    model.run_for(5)
    assert model.events == [Event.WAITING]
    model.snapshot_fields["is_answered"] = True
    model.update_screen(focus=Focus.PERMISSION)
    model.run_for(HOUR)
    assert (model.events, model.action_log) == ([Event.WAITING, Event.RESUMED, Event.NEEDS_USER], [])
    assert model.state.limit_count == 1


def test_refused_auto_continue_counts_as_attempt():
    model, resets_at = start_countdown()
    model.run_for(resets_at + 60 - model.now)
    model.auto_continue, model.snapshot_fields = AutoContinueState.NONE, {"continued_at": model.now - 1}
    model.add_stop(resets_in=-60)
    model.run_for(10)
    assert (model.status.reason, model.events) == (Reason.STILL_ACTIVE, [Event.WAITING])
    model.run_for(60)
    assert len(model.accepted) == 1


def test_user_can_cancel_and_restart_auto_continue():
    model, _ = start_countdown(retry_message="tests first")
    model.auto_continue = AutoContinueState.CANCELLED
    model.run_for(60)
    assert model.status.reason is Reason.AUTO_CONTINUE_CANCELLED
    model.auto_continue = AutoContinueState.COUNTING
    model.run_for(60)
    assert model.status.state is SessionState.WAITING


@pytest.mark.parametrize("trigger", ["command", "in Claude Code"])
def test_cancel_applies_only_to_current_limit(model, trigger):
    model.add_stop()
    model.auto_continue = AutoContinueState.NONE if trigger == "command" else AutoContinueState.CANCELLED
    model.run_step(Request.CANCEL if trigger == "command" else None)
    model.auto_continue = AutoContinueState.NONE
    model.run_for(2 * HOUR)
    assert (model.action_log, model.status.state) == ([], SessionState.CANCELLED)
    model.add_stop()
    model.run_for(2 * HOUR)
    assert len(model.accepted) == 1


def test_cancel_survives_stop_that_disappears_temporarily(model):
    model.add_stop()
    model.run_step(Request.CANCEL)
    model.turn = TurnState.ENDED
    model.run_for(10)
    model.turn = TurnState.STOPPED
    model.run_for(2 * HOUR)
    assert (model.action_log, model.status.state) == ([], SessionState.CANCELLED)


def test_architecture_diagram_matches_transition_table():
    document = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    expected = {
        tuple("[*]" if stage is NoneType else stage.__name__ for stage in (source, target))
        for source, targets in transitions.LEGAL_TRANSITIONS.items()
        for target in targets
    }
    assert set(re.findall(r"(?m)^ +(\S+) --> ([^\s:]+)", document)) == expected


def test_illegal_transition_of_resume_raises(model):
    model.add_stop()
    model.run_step()
    with pytest.raises(transitions.IllegalTransitionError, match="from Scheduled to Typing"):
        transitions.set_stage(model.state, Typing(("go on",), 1))


def test_illegal_transition_of_follow_up_raises(model):
    model.queue_messages("deploy")
    model.run_until(Key.SUBMIT)
    with pytest.raises(transitions.IllegalTransitionError, match="from Sent to Standby"):
        transitions.set_stage(model.state, Standby(Reason.SUPERSEDED))


def test_paste_reported_undelivered_after_auto_continue_rolls_back_without_error():
    model = Model()
    model.add_stop(resets_in=1)
    model.start_hang()
    model.run_until(PasteText)
    model.turn, model.snapshot_fields["continued_at"] = TurnState.WORKING, model.now
    model.run_step()
    model.is_input_undelivered = True
    assert isinstance(
        transitions.roll_back_undelivered_key(model.state, model.build_observation(), model.now).stage, Ready
    )
    model.run_for(MINUTE)
    assert (len(model.actions), model.status.reason) == (1, Reason.AWAITING_ANSWER)
