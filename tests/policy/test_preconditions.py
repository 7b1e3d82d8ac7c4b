"""Checks, holds, slash commands and the preconditions of a task."""

from copy import replace

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.messages import CommandOutcome, CommandResult
from claude_restarter.claude.screen import Focus
from claude_restarter.claude.stops import Stop, StopCause
from claude_restarter.claude.tracking import TurnState
from claude_restarter.policy.observation import BackendKind, DependencyState, ModState, Quota, Request
from claude_restarter.policy.reasons import Event, Reason, RequestResult, SessionState
from claude_restarter.policy.state import (
    TASK_MESSAGE_ID,
    Checking,
    Dependency,
    PasteText,
    QueuedMessage,
    SendMessage,
    Status,
    StopMonitoring,
)
from support.model import DRAFT, FOLLOW_UP_PREFIX, Model

HOUR = 3600


def build_checked_model(exit_code, **options):
    model = Model()
    model.check_exit_code = exit_code
    model.queue_messages("pr", "deploy", check="pytest", **options)
    return model


def build_command_model(text):
    model = Model()
    model.observation_fields = {"mod_state": ModState.LISTENING}
    model.queued_messages = (QueuedMessage("command", text, model.now),)
    model.queue_messages("next")
    return model


def build_task_model(**preconditions):
    model = Model(backend_kind=BackendKind.TASK)
    model.queued_messages = (QueuedMessage(TASK_MESSAGE_ID, f"{FOLLOW_UP_PREFIX}task", model.now, **preconditions),)
    return model


def test_failed_check_pauses_queue_with_one_notification():
    model = build_checked_model(3)
    model.run_for(HOUR)
    model.restart_monitor()
    model.run_for(60)
    assert (model.action_log, model.check_count) == ([], 1)
    assert model.status == Status(SessionState.NEEDS_USER, Reason.CHECK_FAILED, subject="3")
    assert model.events == [Event.NEEDS_USER]


@pytest.mark.parametrize(("prompts", "expected"), [(((2e6, 1),), ["pr"]), ((), [])])
def test_check_runs_again_after_typed_turn_but_not_after_side_turn(prompts, expected):
    model = build_checked_model(1)
    model.run_for(60)
    model.check_exit_code, model.snapshot_fields = 0, {"prompted_at": model.now, "prompts": prompts}
    model.run_for(60)
    assert model.accepted == expected


def test_now_overrides_time_but_not_check():
    model = build_checked_model(1, due_at=2e6)
    model.run_for(60)
    assert model.check_count == 0
    model.run_step(Request.NOW)
    model.run_for(60)
    assert (model.check_count, model.accepted) == (1, [])
    model.check_exit_code = 0
    model.run_step(Request.NOW)
    model.run_for(60)
    assert (model.accepted, model.request_results) == (["pr"], [RequestResult.ACCEPTED] * 2)


def test_check_times_out_after_an_hour():
    model = build_checked_model(None)
    model.run_for(HOUR - 1, poll_seconds=600)
    assert isinstance(model.state.stage, Checking)
    model.run_for(2, poll_seconds=600)
    assert (model.state.stage, model.status.reason) == (None, Reason.CHECK_TIMEOUT)


def test_cancel_ends_check_even_if_it_has_just_passed():
    model = build_checked_model(None)
    model.run_for(60)
    model.check_exit_code = 0
    model.run_step(Request.CANCEL)
    model.queued_messages = (QueuedMessage("first", f"{FOLLOW_UP_PREFIX}first", model.now), *model.queued_messages)
    model.run_for(HOUR)
    assert (model.accepted, model.status.state) == ([], SessionState.CANCELLED)
    assert model.request_results == [RequestResult.ACCEPTED]


def test_result_of_check_is_discarded_if_a_turn_ran_meanwhile():
    model = build_checked_model(None)
    model.run_for(60)
    model.check_exit_code, model.snapshot_fields = 0, {"prompted_at": model.now - 1}
    model.run_for(60)
    assert (model.check_count, model.accepted) == (2, ["pr"])


@pytest.mark.parametrize("hold", [Reason.PAUSED_BY_USER, Reason.QUEUE_IN_EDITOR])
def test_hold_withdraws_message_but_not_resume(hold):
    model = Model()
    model.queue_messages("pr")
    model.run_until(PasteText)
    model.queue_hold = hold
    model.run_step(Request.NOW)
    model.run_for(60)
    assert (model.accepted, model.text, model.status.reason, model.events) == ([], "", hold, [])
    model.add_stop()
    model.run_for(2 * HOUR)
    assert model.accepted == [model.config.retry_message]


def test_slash_command_goes_through_mod_and_leaves_draft():
    model = build_command_model("/audit billing")
    model.type_text(DRAFT)
    model.update_screen(focus=Focus.LIMIT_MENU)
    model.run_until(SendMessage)
    assert (model.actions, model.text) == ([Key.CLOSE_DIALOG, SendMessage("/audit billing", False)], DRAFT)


def test_slash_command_is_not_typed_without_mod():
    model = build_command_model("/audit")
    model.observation_fields = {}
    model.run_for(HOUR)
    assert (model.action_log, model.status.reason) == ([], Reason.COMMAND_NEEDS_MOD)


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [(CommandOutcome.FAILED, Reason.COMMAND_FAILED), (CommandOutcome.REFUSED, Reason.COMMAND_REFUSED)],
)
def test_failed_slash_command_stays_first(outcome, reason):
    model = build_command_model("/audit")
    model.run_until(SendMessage)
    model.snapshot_fields["command_result"] = CommandResult("audit", outcome, model.now)
    model.run_for(HOUR)
    assert (len(model.action_log), len(model.queued_messages), model.status.reason) == (1, 2, reason)
    assert model.events == [Event.NEEDS_USER]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_compact_is_run_again_after_limit_and_then_once(is_restarted):
    model = build_command_model("/compact")
    model.run_until(SendMessage)
    limit = Stop(StopCause.FIVE_HOUR_LIMIT, model.now, model.now + HOUR)
    model.snapshot_fields["command_result"] = CommandResult("compact", CommandOutcome.FAILED, model.now, limit)
    model.run_until(SendMessage)
    assert model.now >= limit.resets_at + model.config.margin_seconds
    model.snapshot_fields["command_result"] = CommandResult("compact", CommandOutcome.SUCCEEDED, model.now)
    if is_restarted:
        model.restart_monitor()
    model.run_for(HOUR)
    assert (model.actions.count(SendMessage("/compact", False)), model.accepted) == (2, ["next"])


def test_result_of_another_command_does_not_complete_queued_one():
    model = build_command_model("/audit")
    model.run_until(SendMessage)
    model.snapshot_fields["command_result"] = CommandResult("audit", CommandOutcome.FAILED, model.now)
    model.run_for(60)
    model.snapshot_fields["command_result"] = CommandResult("rename", CommandOutcome.SUCCEEDED, model.now)
    model.run_for(10)
    assert (model.accepted, len(model.queued_messages)) == ([], 2)


def test_conversation_that_user_cleared_at_limit_is_not_complete():
    model = Model()
    model.snapshot_fields = {"has_transcript": True}
    model.add_stop()
    model.run_for(60)
    model.turn, model.snapshot_fields = TurnState.ENDED, {"is_answered": False}
    model.run_for(60)
    assert (model.state.pending_resume, model.state.is_complete) == (None, False)


def test_long_compaction_is_not_taken_for_ignored():
    model = build_command_model("/compact")
    model.run_until(SendMessage)
    model.turn = TurnState.WORKING
    model.run_for(300)
    model.turn, model.snapshot_fields = TurnState.ENDED, {"status_at": model.now}
    model.run_for(1)
    model.snapshot_fields["command_result"] = CommandResult("compact", CommandOutcome.SUCCEEDED, model.now)
    model.run_for(60)
    assert model.accepted == ["next"]


def test_task_waits_for_dependency_then_limit_then_check():
    model = build_task_model(after=Dependency("ab12", None, "billing"), check="true")
    model.check_exit_code = 0
    model.run_for(HOUR)
    assert (model.status.reason, model.events) == (Reason.DEPENDENCY, [])
    model.quota = Quota(dependency=DependencyState.FAILED)
    model.run_for(HOUR)
    assert (model.status.state, model.events) == (SessionState.NEEDS_USER, [Event.NEEDS_USER])
    limit = Stop(StopCause.WEEKLY_LIMIT, model.now, model.now + HOUR)
    model.quota = Quota(dependency=DependencyState.COMPLETE, account_limit=limit)
    model.run_for(HOUR)
    assert (model.status.reason, model.check_count) == (Reason.KNOWN_LIMIT, 0)
    model.run_for(HOUR)
    assert (model.accepted, model.check_count) == (["task"], 1)


def test_task_is_withdrawn_if_dependency_was_working_after_all():
    model = build_task_model(after=Dependency("ab12", None, "billing"))
    model.quota = Quota(dependency=DependencyState.COMPLETE)
    model.run_for(1)
    model.quota = Quota(dependency=DependencyState.PENDING)
    model.run_for(HOUR)
    assert model.accepted == []


def test_cancel_ends_task():
    model = build_task_model(due_at=2e6)
    model.run_step(Request.CANCEL)
    assert (model.final_action, model.request_results) == (StopMonitoring(), [RequestResult.ACCEPTED])


def test_dialog_at_launch_needs_user_and_gets_no_key():
    model = Model()
    model.state, model.turn = replace(model.state, launched_at=model.now), TurnState.OUT_OF_SIGHT
    model.update_screen(focus=Focus.UNKNOWN)
    model.queue_messages("task")
    model.run_for(20)
    assert (model.status.reason, model.events) == (Reason.LAUNCHING, [])
    model.run_for(HOUR)
    assert (model.status.reason, model.events, model.action_log) == (Reason.STARTUP_DIALOG, [Event.NEEDS_USER], [])
