"""Delivery to a conversation that has no pane."""

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus
from claude_restarter.claude.stops import StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.policy.observation import (
    BackendKind,
    ModState,
    Request,
)
from claude_restarter.policy.reasons import Event, LogEvent, Reason, SessionState
from claude_restarter.policy.state import (
    RespawnJob,
    SendMessage,
)
from support.model import Model

HOUR = 3600


def build_plugin_model(**config):
    model = Model(backend_kind=BackendKind.PLUGIN, **config)
    model.observation_fields = {"mod_state": ModState.LISTENING, "key_bindings": {}}
    return model


def test_message_is_delivered_once_after_system_suspend():
    model = build_plugin_model()
    model.add_stop(resets_in=100 * HOUR)
    model.run_for(60)
    model.jump_clock(200 * HOUR)
    model.run_for(60)
    assert (model.actions, model.events) == (
        [SendMessage(model.config.retry_message, is_resume=True)],
        [Event.WAITING, Event.RESUMED, Event.FINISHED],
    )


def test_error_is_retried_with_backoff():
    model = build_plugin_model()
    model.add_stop(StopKind.ERROR, duration=200)
    model.run_for(HOUR)
    assert (len(model.submit_times), len(model.accepted)) == (3, 1)


def test_message_that_starts_no_turn_needs_user():
    model = build_plugin_model()
    model.add_stop()
    model.start_hang()
    model.run_for(5 * HOUR)
    assert (len(model.action_log), model.status.reason) == (1, Reason.MESSAGE_IGNORED)
    assert (model.status.state, model.events) == (SessionState.NEEDS_USER, [Event.WAITING, Event.NEEDS_USER])


def test_unreachable_menu_notifies_immediately_and_blocks_delivery():
    model = build_plugin_model()
    model.add_stop(has_menu=True)
    model.run_for(10)
    assert (model.status.reason, model.events) == (Reason.MENU_UNREACHABLE, [Event.NEEDS_USER])
    model.run_for(2 * HOUR)
    model.update_screen(focus=Focus.INPUT)
    model.run_for(10)
    assert len(model.accepted) == 1


@pytest.mark.parametrize("is_hung", [False, True])
def test_menu_in_owned_terminal_gets_one_escape(is_hung):
    model = build_plugin_model()
    model.observation_fields["key_bindings"] = {Key.CLOSE_DIALOG: "\x1b"}
    resets_at = model.add_stop(has_menu=True)
    if is_hung:
        model.start_hang()
    model.run_for(2 * HOUR)
    assert (model.action_log[0][0], model.actions.count(Key.CLOSE_DIALOG), len(model.accepted)) == (
        resets_at + 120,
        1,
        not is_hung,
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.update_screen(focus=Focus.UNKNOWN), Reason.UNKNOWN_SCREEN),
        (lambda model: model.observation_fields.update(mod_state=ModState.NOT_LOADED), Reason.MOD_NOT_LOADED),
        (lambda model: model.run_step(Request.CANCEL), Reason.CANCELLED),
        (lambda model: vars(model).update(turn=TurnState.WORKING), None),
    ],
)
def test_unmet_precondition_blocks_delivery_with_reason(change, reason):
    model = build_plugin_model()
    model.add_stop()
    model.run_step()
    change(model)
    model.run_for(2 * HOUR)
    assert (model.action_log, model.status.reason) == ([], reason)


def test_stop_after_long_turn_is_resumed():
    model = build_plugin_model()
    model.turn = TurnState.WORKING
    model.run_for(HOUR)
    model.turn = TurnState.ENDED
    model.run_for(5)
    model.add_stop()
    model.run_for(2 * HOUR)
    assert model.actions[0] == SendMessage(model.config.retry_message, is_resume=True)


def test_late_mod_is_not_reported_missing_within_grace_period():
    model = build_plugin_model()
    model.observation_fields["mod_state"] = ModState.NOT_LOADED
    model.add_stop()
    model.run_for(9, poll_seconds=1)
    assert (model.status.state, model.events) == (SessionState.WAITING, [Event.WAITING])


def test_missing_mod_notifies_on_time_with_long_poll_interval():
    model = build_plugin_model()
    model.observation_fields["mod_state"] = ModState.NOT_LOADED
    model.add_stop()
    model.run_for(20, poll_seconds=HOUR)
    assert (model.status.reason, model.events) == (Reason.MOD_NOT_LOADED, [Event.WAITING, Event.NEEDS_USER])


def test_now_request_waits_for_menu_to_open():
    model = build_plugin_model()
    model.add_stop()
    model.run_step(Request.NOW)
    model.run_for(1.5)
    model.update_screen(focus=Focus.LIMIT_MENU)
    model.run_for(60)
    assert (model.action_log, model.status.reason) == ([], Reason.MENU_UNREACHABLE)


def test_mod_that_stops_listening_after_submission_is_not_reported_missing():
    model = build_plugin_model()
    model.add_stop()
    model.start_hang()
    model.run_until(SendMessage)
    model.observation_fields["mod_state"] = ModState.NOT_LOADED
    model.run_for(20)
    assert (model.status.state, model.events) == (SessionState.RESUMING, [Event.WAITING])


def test_missing_mod_is_reported_only_after_auto_continue_fails():
    model = build_plugin_model()
    model.observation_fields["mod_state"] = ModState.NOT_LOADED
    resets_at, model.auto_continue = model.add_stop(), AutoContinueState.COUNTING
    model.run_for(resets_at + 170 - model.now)
    assert (model.status.reason, model.events) == (Reason.AUTO_CONTINUE_FIRST, [Event.WAITING])
    model.run_for(60)
    assert (model.status.reason, model.events) == (Reason.COUNTDOWN_UNREACHABLE, [Event.WAITING, Event.NEEDS_USER])
    assert model.action_log == []


@pytest.mark.parametrize("request_now", [None, Request.NOW])
def test_message_is_held_while_countdown_runs(request_now):
    model = build_plugin_model(retry_message="tests first", margin_seconds=2)
    model.observation_fields["key_bindings"] = {Key.CLOSE_DIALOG: "\x1b"}  # No key is used on a countdown.
    model.add_stop()
    model.auto_continue = AutoContinueState.COUNTING
    model.run_step(request_now)
    model.run_for(2 * HOUR)
    assert (model.action_log, model.status.reason) == ([], Reason.COUNTDOWN_UNREACHABLE)
    model.auto_continue = AutoContinueState.NONE
    model.run_for(60)
    assert model.accepted == ["tests first"]


def test_declined_resume_is_retried_and_delivered_once():
    model = build_plugin_model()
    model.add_stop()
    model.undelivered_key_count = 2
    model.run_for(2 * HOUR)
    assert (model.accepted, model.log_events.count(LogEvent.INPUT_NOT_DELIVERED)) == ([model.config.retry_message], 2)


def test_declined_follow_up_stays_queued_and_is_delivered_once():
    model = build_plugin_model()
    model.queue_messages("tests")
    model.undelivered_key_count = 1
    model.run_until(SendMessage)
    model.run_step()
    assert (model.accepted, len(model.queued_messages)) == ([], 1)
    model.run_for(60)
    assert model.actions == [SendMessage("then tests", is_resume=False)]


def test_cancel_after_decline_prevents_retry():
    model = build_plugin_model()
    model.add_stop()
    model.undelivered_key_count = 1
    model.run_until(SendMessage)
    model.run_step(Request.CANCEL)
    model.run_for(2 * HOUR)
    assert (model.action_log, model.status.reason) == ([], Reason.CANCELLED)


def build_model_without_job_process():
    model = build_plugin_model()
    model.observation_fields["mod_state"] = ModState.NEEDS_RESPAWN
    return model, model.add_stop()


def test_job_is_respawned_when_resume_is_due_and_then_gets_message():
    model, resets_at = build_model_without_job_process()
    model.run_until(RespawnJob)
    assert (model.now > resets_at, model.events) == (True, [Event.WAITING])
    model.run_for(20)
    model.observation_fields["mod_state"] = ModState.LISTENING
    model.run_for(60)
    assert model.actions == [RespawnJob(), SendMessage(model.config.retry_message, is_resume=True)]


def test_failed_respawn_notifies_and_is_repeated_only_by_now():
    model, _ = build_model_without_job_process()
    model.run_for(5 * HOUR)
    assert (model.actions, model.status.reason) == ([RespawnJob()], Reason.RESPAWN_FAILED)
    assert model.events == [Event.WAITING, Event.NEEDS_USER]
    model.run_step(Request.NOW)
    model.run_for(HOUR)
    assert model.actions == [RespawnJob()] * 2


def test_version_without_mods_is_reported_before_reset_and_gets_no_message():
    model = build_plugin_model()
    model.observation_fields["mod_state"] = ModState.UNSUPPORTED
    model.add_stop()
    model.run_for(10)
    assert (model.status.reason, model.events) == (Reason.CLAUDE_TOO_OLD, [Event.NEEDS_USER])
    model.run_for(2 * HOUR)
    assert (model.status.reason, model.action_log) == (Reason.CLAUDE_TOO_OLD, [])


def test_wait_survives_many_refused_now_requests():
    model = build_plugin_model()
    model.add_stop(resets_in=5 * HOUR)
    for _ in range(12):
        model.run_step(Request.NOW)
        model.run_for(60)
    assert (len(model.submit_times), model.status.state) == (12, SessionState.WAITING)
    model.run_for(6 * HOUR)
    assert len(model.accepted) == 1


def test_rewind_ends_wait():
    model = build_plugin_model()
    model.add_stop()
    model.run_for(60)
    model.turn, model.snapshot_fields["is_rewound"] = TurnState.ENDED, True
    model.run_for(2 * HOUR)
    assert (model.action_log, model.state.pending_resume, model.log_events[-1]) == ([], None, LogEvent.REWOUND)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_late_decline_of_ignored_message_retries_it_unless_cancelled(is_cancelled):
    model = build_plugin_model()
    model.add_stop()
    model.start_hang()
    model.run_for(2 * HOUR)
    assert model.status.reason is Reason.MESSAGE_IGNORED
    model.run_step(Request.CANCEL if is_cancelled else None)
    model.buffered_actions, model.is_input_undelivered = None, True
    model.run_for(60)
    assert model.accepted == ([] if is_cancelled else [model.config.retry_message])
