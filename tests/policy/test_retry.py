"""When a resume is attempted, and when attempts end."""

from copy import replace
from itertools import pairwise

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.stops import StopCause, StopKind
from claude_restarter.config import Config
from claude_restarter.policy.observation import (
    BackendKind,
    Request,
)
from claude_restarter.policy.reasons import Event, LogEvent, Reason, SessionState
from claude_restarter.policy.state import (
    PasteText,
    PressKey,
    SendMessage,
    StopMonitoring,
)
from support.model import Model

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR


def list_intervals(timestamps):
    return [later - earlier for earlier, later in pairwise(timestamps)]


def test_throttling_escalates_to_limit_after_retry_timeout(model):
    start = model.now
    model.add_stop(StopKind.ERROR, duration=20 * HOUR, cause=StopCause.THROTTLED)
    model.run_for(3 * HOUR, poll_seconds=MINUTE)
    assert (model.state.pending_resume.stop.cause, model.status.reason) == (
        StopCause.PERSISTENT_THROTTLING,
        Reason.ESTIMATED_TIME,
    )
    model.run_for(30 * HOUR, poll_seconds=10 * MINUTE)
    late_attempts = [sent_at for sent_at in model.submit_times if sent_at > start + 2.2 * HOUR]
    hour_intervals = [round((later - earlier) / HOUR) for earlier, later in pairwise(late_attempts)]
    assert (hour_intervals, model.accepted) == ([1, 2, 4, 5, 5, 5], [Config().retry_message])
    assert Event.GAVE_UP not in model.events and LogEvent.RESUMED in model.log_events


def test_limit_without_reset_time_is_retried_at_window_end(model):
    start = model.now
    model.add_stop(resets_in=None, duration=5 * HOUR, cause=StopCause.FIVE_HOUR_LIMIT)
    model.run_for(8 * HOUR, poll_seconds=MINUTE)
    assert model.submit_times[-1] - start == pytest.approx(5 * HOUR + 120, abs=10)


def test_first_key_is_pressed_at_reset_plus_margin(model):
    resets_at = model.add_stop(has_menu=True)
    model.run_for(2 * HOUR, poll_seconds=600)
    message = Config().retry_message
    assert [action for _, action in model.action_log] == [
        PressKey(Key.CLOSE_DIALOG),
        PasteText(f"{message} "),
        PressKey(Key.SUBMIT),
    ]
    assert model.action_log[0][0] == resets_at + 120
    assert (model.accepted, model.events) == ([message], [Event.WAITING, Event.RESUMED, Event.FINISHED])


def test_late_reset_backs_off_exponentially_from_30_seconds(model):
    model.add_stop(resets_in=60, duration=600)
    model.run_for(HOUR)
    assert list_intervals(model.submit_times) == pytest.approx([32, 62, 122, 242], abs=3)
    assert (len(model.accepted), model.events) == (1, [Event.WAITING, Event.RESUMED, Event.FINISHED])


def test_due_time_is_estimated_until_reset_time_appears(model):
    start = model.now
    model.add_stop(resets_in=None, duration=100 * HOUR)
    model.run_for(18 * HOUR, poll_seconds=60)
    assert model.status.reason is Reason.ESTIMATED_TIME
    assert list_intervals([start, *model.submit_times]) == pytest.approx(
        [hours * HOUR for hours in (0.5, 1, 2, 4, 5, 5)], abs=10
    )
    resets_at = model.add_stop()
    model.run_step()
    assert model.status.due_at == resets_at + 120


def test_errors_back_off_for_two_hours_with_error_message(model):
    model.add_stop(StopKind.ERROR, duration=100 * HOUR)
    model.run_for(3 * HOUR)
    delays = list_intervals(model.submit_times)
    assert 60 <= delays[0] <= 78 and max(delays) <= 306 and len(set(map(round, delays[4:]))) > 3
    assert model.submit_times[-1] - model.submit_times[0] == pytest.approx(2 * HOUR, abs=330)
    assert (model.status.state, model.events) == (SessionState.GIVEN_UP, [Event.WAITING, Event.GAVE_UP])
    assert "limit" not in model.action_log[0][1].text


def test_max_retries_counts_limits_and_neither_refusals_nor_errors():
    model = Model(max_retries=2)
    for kind in (StopKind.ERROR, StopKind.LIMIT, StopKind.ERROR, StopKind.LIMIT, StopKind.ERROR):
        model.add_stop(kind, resets_in=1, duration=600)
        model.run_for(HOUR)
    assert (len(model.accepted), len(model.submit_times) > 15) == (5, True)
    model.add_stop()
    model.run_for(2 * HOUR)
    assert (len(model.accepted), model.status.reason) == (5, Reason.MAX_RETRIES)
    model.run_step(Request.NOW)
    model.run_for(10)
    assert len(model.accepted) == 6


def test_raising_max_retries_reschedules_resume():
    model = Model(max_retries=1)
    for _ in range(2):
        model.add_stop()
        model.run_for(2 * HOUR)
    model.config = Config(max_retries=2)
    model.run_for(10)
    assert len(model.accepted) == 2


def test_refusal_by_different_limit_counts_as_new_limit():
    model = Model(max_retries=1)
    model.add_stop(duration=DAY)
    model.run_until(Key.SUBMIT)
    model.add_stop(resets_in=DAY)
    model.run_for(10)
    assert model.status.reason is Reason.MAX_RETRIES


@pytest.mark.parametrize(("resets_in", "days"), [(4 * DAY, 6), (None, 32)])
def test_limit_that_never_resets_times_out(resets_in, days):
    model = Model()
    start = model.now
    model.add_stop(resets_in=resets_in, duration=100 * DAY)
    model.run_for(40 * DAY, poll_seconds=DAY)
    assert model.status.reason is Reason.RETRY_TIMEOUT
    assert model.submit_times[-1] - start == pytest.approx(days * DAY, abs=5 * HOUR)


def test_system_suspend_does_not_count_toward_retry_timeout(model):
    model.add_stop(StopKind.ERROR, duration=10 * HOUR + 900)
    model.run_for(600)
    model.jump_clock(10 * HOUR)
    model.run_for(HOUR)
    assert len(model.accepted) == 1


def test_non_retryable_stop_notifies_once(model):
    model.add_stop(StopKind.NEEDS_USER)
    model.run_for(HOUR)
    assert (model.action_log, model.events) == ([], [Event.NEEDS_USER])
    model.run_step(Request.NOW)
    model.run_for(10)
    assert len(model.accepted) == 1


def test_auto_continue_gets_three_minute_grace_period(model):
    resets_at, model.auto_continue = model.add_stop(), AutoContinueState.COUNTING
    model.run_for(2 * HOUR)
    assert model.action_log[0][0] == resets_at + 180


def test_resume_starts_at_first_observation_after_system_suspend(model):
    model.add_stop()
    model.run_for(10)
    model.jump_clock(9 * HOUR)
    model.auto_continue = AutoContinueState.ASKS
    assert isinstance(model.run_step(), PasteText)


def test_early_attempt_keeps_due_time(model):
    resets_at = model.add_stop()
    model.run_for(10)
    model.run_step(Request.NOW)
    model.run_for(20)
    assert (len(model.submit_times), model.status.due_at) == (1, resets_at + 120)


def test_clock_set_back_does_not_extend_backoff(model):
    model.add_stop(StopKind.ERROR, duration=-100 * HOUR)
    model.run_for(5)
    model.jump_clock(-10 * HOUR)
    model.run_for(45)
    assert len(model.accepted) == 1


def test_week_of_limits_is_resumed_once_each(model):
    for count in range(1, 35):
        model.add_stop(resets_in=4 * HOUR, duration=4 * HOUR + 50 * (count % 5), has_menu=count % 2)
        model.run_for(5 * HOUR, poll_seconds=600)
        assert len(model.accepted) == count


@pytest.mark.parametrize(
    ("backend_kind", "should_wait"),
    [(BackendKind.PRINT, False), (BackendKind.RUN, True), (BackendKind.USER_PANE, True)],
)
@pytest.mark.parametrize(
    "stop",
    [{"resets_in": 8 * DAY + 60}, {"kind": StopKind.ERROR, "cause": StopCause.NO_CONNECTION}],
    ids=["distant resets_at", "no connection"],
)
def test_only_print_fails_fast_on_distant_reset_or_no_connection(backend_kind, should_wait, stop):
    model = Model(backend_kind=backend_kind)
    model.add_stop(**stop)
    assert (model.run_step() == StopMonitoring(), model.events) == (not should_wait, [Event.WAITING] * should_wait)


def test_print_that_has_connected_before_waits_for_connection():
    model = Model(backend_kind=BackendKind.PRINT)
    model.add_stop(resets_in=8 * DAY - 60, duration=9 * DAY)
    model.run_for(8 * DAY, poll_seconds=DAY)
    model.run_until(SendMessage)
    model.add_stop(StopKind.ERROR, duration=HOUR, cause=StopCause.NO_CONNECTION)
    model.run_for(600)
    assert (model.final_action, model.status.state) == (None, SessionState.WAITING)


def test_retry_after_time_is_honored_on_every_attempt():
    model = Model()
    for _ in range(3):
        start = model.now
        model.add_stop(StopKind.ERROR, duration=HOUR)
        model.stop = replace(model.stop, at=start + 0.5, resets_at=start + 600)
        model.run_until(PasteText)
        assert model.now == start + 600
        model.run_until(Key.SUBMIT)
    assert model.events == [Event.WAITING]
