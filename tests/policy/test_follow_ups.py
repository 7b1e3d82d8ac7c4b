"""When queued messages are sent."""

from copy import replace

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.messages import hash_text
from claude_restarter.claude.screen import Focus
from claude_restarter.claude.stops import StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.policy.observation import (
    BackendKind,
    Instance,
    Request,
    ServiceState,
    TerminalState,
)
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import (
    PasteText,
    Status,
    StopMonitoring,
)
from support.model import DRAFT, Model

HOUR = 3600


def finish_turn(model):
    model.turn = TurnState.ENDED
    model.run_for(60)


@pytest.mark.parametrize("backend_kind", [BackendKind.PRIVATE_PANE, BackendKind.RUN])
def test_one_message_is_sent_per_finished_turn_and_resume_has_priority(backend_kind):
    model = Model(backend_kind=backend_kind)
    model.turn = TurnState.WORKING
    model.queue_messages("tests", "pr")
    model.run_for(HOUR)
    assert model.action_log == []
    finish_turn(model)
    model.run_for(HOUR)
    assert model.accepted == ["tests"]
    model.add_stop()
    model.run_for(2 * HOUR)
    assert (model.accepted, Event.FINISHED in model.events) == (["tests", model.config.retry_message, "pr"], False)
    finish_turn(model)
    assert (model.final_action, model.events[2:]) == (
        (StopMonitoring(), []) if backend_kind is BackendKind.RUN else (None, [Event.FINISHED])
    )


def test_user_started_turn_does_not_notify():
    model = Model()
    model.turn = TurnState.WORKING
    model.run_for(60)
    finish_turn(model)
    assert model.events == []


def test_due_time_uses_wall_clock_and_blocks_later_messages():
    model = Model()
    model.queue_messages("first", due_at=model.now + 50 * HOUR)
    model.queue_messages("second")
    model.terminal = TerminalState.NONE
    model.run_for(30 * HOUR, poll_seconds=600)
    assert (model.action_log, model.events, model.final_action, model.status.state) == (
        [],
        [],
        None,
        SessionState.WAITING,
    )
    model.jump_clock(21 * HOUR)
    model.run_for(10)
    assert model.accepted == ["first"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.update_screen(focus=Focus.PERMISSION), Reason.PERMISSION),
        (lambda model: model.update_screen(focus=Focus.SHELL_MODE), Reason.SHELL_MODE),
        (lambda model: model.add_stop(StopKind.NEEDS_USER), Reason.NOT_RETRYABLE),
        (lambda model: (model.add_stop(), model.run_step(Request.CANCEL)), Reason.CANCELLED),
        (lambda model: model.snapshot_fields.update(interrupted_at=model.now + 1), Reason.QUEUE_PAUSED),
        (lambda model: vars(model).update(turn=TurnState.ELSEWHERE), Reason.OUTDATED_INSTANCE),
        (lambda model: vars(model).update(service_state=ServiceState.DISABLED), Reason.DISABLED),
        (lambda model: vars(model).update(peers=(Instance(True, 9, "other"),)), Reason.SUPERSEDED),
        (lambda model: vars(model).update(peers=(Instance(True, 9),)), Reason.OPEN_ELSEWHERE),
    ],
)
def test_unmet_precondition_blocks_follow_up_with_reason(change, reason):
    model = Model()
    model.queue_messages("tests")
    change(model)
    model.run_for(3 * HOUR)
    assert (model.action_log, model.status.reason) == ([], reason)


@pytest.mark.parametrize("trigger", ["now", "another turn", "queued after the interruption"])
def test_paused_queue_continues(trigger):
    model = Model()
    model.snapshot_fields["interrupted_at"] = model.now + (-1 if trigger == "queued after the interruption" else 1)
    model.queue_messages("tests")
    model.run_for(60)
    assert model.events == [Event.NEEDS_USER] * (not model.accepted)
    model.run_step(Request.NOW) if trigger == "now" else model.snapshot_fields.clear()
    model.run_for(60)
    assert model.accepted == ["tests"]


def test_late_recorded_interruption_pauses_queue():
    model = Model()
    model.queue_messages("tests")
    model.run_for(1)
    model.snapshot_fields["interrupted_at"] = model.now - 0.5
    model.run_for(HOUR)
    assert (model.action_log, model.status.reason) == ([], Reason.QUEUE_PAUSED)


def test_follow_up_preserves_draft():
    model = Model()
    model.type_text(DRAFT)
    model.queue_messages("tests")
    model.run_for(60)
    assert (model.accepted, model.text) == (["tests"], DRAFT)


@pytest.mark.parametrize(
    "change", [lambda model: vars(model).update(queued_messages=()), lambda model: model.add_stop()]
)
def test_follow_up_is_erased_if_dequeued_or_stopped_before_enter(change):
    model = Model()
    model.queue_messages("tests")
    model.run_until(PasteText)
    change(model)
    model.run_for(60)
    assert (model.submit_times, model.text) == ([], "")


@pytest.mark.parametrize(
    ("after", "text", "was_sent"), [(0.1, "then tests", True), (-60, "then tests", False), (9, "hi", False)]
)
def test_transcript_decides_whether_claimed_message_was_sent(after, text, was_sent):
    model = Model()
    model.queue_messages("tests")
    model.queued_messages = (replace(model.queued_messages[0], claimed_at=model.now),)
    model.snapshot_fields["prompts"] = ((model.now + after, hash_text(text)),)
    model.run_for(60)
    assert model.accepted == ["tests"] * (not was_sent)


def test_message_stays_queued_until_prompt_is_in_transcript():
    model = Model()
    model.snapshot_fields["has_transcript"] = True
    model.queue_messages("tests")
    model.run_for(HOUR)
    assert (model.accepted, len(model.queued_messages)) == (["tests"], 1)
    model.snapshot_fields["prompted_at"] = model.now
    model.run_for(3)
    assert model.queued_messages == ()


def test_message_stays_queued_if_hook_stop_is_recorded_after_its_prompt():
    model = Model()
    model.queue_messages("tests")
    model.run_until(Key.SUBMIT)
    model.snapshot_fields |= {"has_transcript": True, "is_answered": False}
    model.snapshot_fields |= {"prompted_at": model.now, "prompts": tuple(model.prompts)}
    model.run_for(1, poll_seconds=0.2)
    model.turn = TurnState.ENDED
    model.snapshot_fields |= {"blocked_at": model.now, "prompts": ()}
    model.run_for(60)
    assert (len(model.queued_messages), model.status.reason) == (1, Reason.BLOCKED_BY_HOOK)


def test_ignored_message_is_not_resent_and_pauses_queue():
    model = Model()
    model.snapshot_fields["has_transcript"] = True
    model.queue_messages("tests", "pr")
    model.run_until(Key.SUBMIT)
    model.turn = TurnState.ENDED
    model.run_for(HOUR)
    assert (model.accepted, model.status.reason) == (["tests"], Reason.QUEUE_PAUSED)


@pytest.mark.parametrize("backend_kind", [BackendKind.PRIVATE_PANE, BackendKind.RUN])
def test_unwritable_store_blocks_follow_up_even_on_now(backend_kind):
    model = Model(backend_kind=backend_kind)
    model.can_claim = False
    model.queue_messages("tests")
    model.run_step(Request.NOW)
    model.run_for(60)
    assert (model.actions, model.status) == ([], Status(SessionState.HELD, Reason.STORE_UNWRITABLE))
    model.can_claim = True
    model.run_for(60)
    assert model.accepted == ["tests"]


def test_unwritable_store_is_not_reported_before_due_time():
    model = Model()
    model.can_claim = False
    model.queue_messages("tests", due_at=model.now + HOUR)
    model.run_for(60)
    assert model.status.reason is Reason.NEXT_MESSAGE


def test_unwritable_store_withdraws_pasted_follow_up_and_restores_draft():
    model = Model()
    model.type_text(DRAFT)
    model.queue_messages("tests")
    model.run_until(PasteText)
    model.can_claim = False
    model.run_for(60)
    assert (model.prompts, model.text, model.status.reason) == ([], DRAFT, Reason.STORE_UNWRITABLE)


def test_unwritable_store_does_not_block_resume(model):
    model.can_claim = False
    model.add_stop()
    model.run_for(2 * HOUR)
    assert model.accepted == [model.config.retry_message]


@pytest.mark.parametrize("has_final_answer", [True, False])
def test_follow_up_is_submitted_within_two_seconds_only_after_final_answer(has_final_answer):
    model = Model()
    model.turn = TurnState.WORKING
    model.queue_messages("tests")
    model.run_for(60)
    model.snapshot_fields["has_final_answer"], ended_at = has_final_answer, model.now
    finish_turn(model)
    (submitted_at,) = model.submit_times
    assert (submitted_at - ended_at < 2) is has_final_answer


def test_starting_turn_is_not_reported_as_paused_queue():
    model = Model()
    model.queue_messages("tests")
    model.now += 1
    model.snapshot_fields = {"is_prompt_aborted": True, "prompted_at": model.now, "interrupted_at": model.now}
    model.run_step()
    assert model.status == Status(SessionState.WORKING)
    model.run_for(60, poll_seconds=HOUR)  # No response follows, so the turn was interrupted.
    assert (model.status.reason, model.action_log) == (Reason.QUEUE_PAUSED, [])


def test_suspend_just_after_enter_does_not_pause_queue():
    model = Model()
    model.turn = TurnState.ENDED
    model.queue_messages("tests", "pr")
    model.run_until(Key.SUBMIT)
    model.turn = TurnState.ENDED
    model.snapshot_fields |= {"has_transcript": True, "prompted_at": model.now + 0.1}
    model.jump_clock(HOUR)
    model.run_for(120)
    assert model.accepted == ["tests", "pr"]
