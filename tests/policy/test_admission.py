"""The reserve, the order and the early lift, for one session."""

from copy import replace

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus
from claude_restarter.claude.stops import StopCause, StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.claude.usage import WindowKind
from claude_restarter.policy.admission import RunningTurn, find_reserved_window, get_admission_deadline
from claude_restarter.policy.forecast import WindowUsage
from claude_restarter.policy.observation import Predecessor, Quota, Request
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Ready, Status
from support.model import Model

HOUR = 3600
NOW = Model().now
WEEKLY_WINDOW = WindowUsage(WindowKind.SEVEN_DAY, 80, NOW + 10 * HOUR, NOW)
RESERVED_QUOTA = Quota((WEEKLY_WINDOW,), {"seven_day": 20})
WORKING = Predecessor("billing", Status(SessionState.WORKING), is_delayed=True)
RESTRICTED_QUOTAS = pytest.mark.parametrize(
    "quota", [RESERVED_QUOTA, Quota(predecessors=(WORKING,))], ids=["reserve", "order"]
)


def build_limited_model(quota, **stop):
    model = Model()
    model.quota = quota
    model.add_stop(**{"cause": StopCause.FIVE_HOUR_LIMIT} | stop)
    return model


def report_usage(model, percent, lifted_at=None, kind=WindowKind.FIVE_HOUR):
    model.quota = Quota((WindowUsage(kind, percent, NOW + HOUR, model.now, lifted_at),))


@pytest.mark.parametrize(
    ("percent", "reserves", "after", "is_reserved"),
    [
        (80, {"seven_day": 20}, NOW, True),
        (79.9, {"seven_day": 20}, NOW, False),
        (80, {"seven_day": 20}, WEEKLY_WINDOW.resets_at, False),
        (100, {"five_hour": 20}, NOW, False),
        (100, {"seven_day": 0}, NOW, False),
    ],
)
def test_reserve_boundary(percent, reserves, after, is_reserved):
    window = replace(WEEKLY_WINDOW, used_percent=percent)
    assert find_reserved_window(Quota((window,), reserves), after) == (window if is_reserved else None)


def test_reserved_window_that_resets_last_is_chosen():
    windows = WindowUsage(WindowKind.FIVE_HOUR, 95, NOW + HOUR, NOW), WEEKLY_WINDOW
    assert find_reserved_window(Quota(windows, {"five_hour": 10, "seven_day": 20}), NOW) == WEEKLY_WINDOW


@pytest.mark.parametrize(
    ("turn", "expected_deadline"),
    [
        pytest.param(RunningTurn([], None, False), None, id="no prompt"),
        pytest.param(RunningTurn([NOW - 899], None, False), NOW + 1, id="recent prompt"),
        pytest.param(RunningTurn([NOW - 900], None, False), None, id="prompt 15 minutes ago"),
        pytest.param(RunningTurn([NOW - 2000, NOW - 100], None, False), NOW + 800, id="last prompt counts"),
        pytest.param(RunningTurn([NOW - 4], NOW - 5, False), None, id="own prompt"),
        pytest.param(RunningTurn([NOW - 60, NOW - 4], NOW - 5, False), None, id="own prompt after the user's"),
        pytest.param(RunningTurn([NOW - 4, NOW - 2], NOW - 5, False), NOW + 898, id="user's prompt after own"),
        pytest.param(RunningTurn([NOW - 4], NOW - 60, False), NOW + 896, id="prompt long after Enter"),
        pytest.param(RunningTurn([NOW - 4], NOW - 5, True), NOW + 60, id="forced"),
    ],
)
def test_admission_deadline_inside_reserve(turn, expected_deadline):
    assert get_admission_deadline(turn, RESERVED_QUOTA, NOW) == expected_deadline


def test_unattended_turn_outside_reserve_is_admitted_for_one_request_whatever_the_order():
    quota = Quota((WEEKLY_WINDOW,), {"seven_day": 10}, (WORKING,))
    assert get_admission_deadline(RunningTurn([], None, False), quota, NOW) == NOW


@pytest.mark.parametrize("message_kind", ["resume", "follow-up"])
def test_message_inside_reserve_waits_for_reset_of_window(message_kind):
    model = Model()
    model.quota, due_at = RESERVED_QUOTA, WEEKLY_WINDOW.resets_at + model.config.margin_seconds
    model.add_stop() if message_kind == "resume" else model.queue_messages("tests")
    model.run_for(60)
    assert model.status == Status(SessionState.WAITING, Reason.RESERVE, due_at, "weekly")
    model.run_for(11 * HOUR, poll_seconds=HOUR)
    assert model.submit_times == [pytest.approx(due_at + 5, abs=5)]


def test_window_that_resets_with_limit_does_not_defer_resume():
    model = build_limited_model(Quota((WindowUsage(WindowKind.FIVE_HOUR, 100, NOW + HOUR, NOW),), {"five_hour": 10}))
    model.run_for(60)
    assert model.status == Status(SessionState.WAITING, None, NOW + HOUR + model.config.margin_seconds)


def test_paused_turn_resumes_when_reserve_is_lowered():
    model = build_limited_model(RESERVED_QUOTA, kind=StopCause.PAUSED.kind, cause=StopCause.PAUSED)
    model.run_for(3 * HOUR, poll_seconds=600)
    assert (model.actions, model.status.reason) == ([], Reason.RESERVE)
    model.quota = replace(RESERVED_QUOTA, reserves={"seven_day": 10})
    model.run_for(10)
    assert len(model.accepted) == 1


@RESTRICTED_QUOTAS
def test_now_overrides_deferral_of_resume(quota):
    model = build_limited_model(quota)
    model.run_for(2 * HOUR, poll_seconds=600)
    assert model.actions == []
    model.run_step(Request.NOW)
    model.run_for(10)
    assert len(model.accepted) == 1


@RESTRICTED_QUOTAS
def test_now_overrides_deferral_of_one_follow_up_only(quota):
    model = Model()
    model.quota = quota
    model.queue_messages("first", "second")
    model.run_for(60)
    model.run_step(Request.NOW)
    model.run_until(Key.SUBMIT)
    model.snapshot_fields["prompted_at"] = model.now
    model.run_for(60)
    assert model.state.is_forced
    model.turn = TurnState.ENDED
    model.run_for(600)
    assert (model.accepted, model.state.is_forced) == (["first"], False)


@RESTRICTED_QUOTAS
def test_ready_resume_is_withdrawn_when_no_longer_admitted(quota):
    model = build_limited_model(Quota())
    model.update_screen(focus=Focus.UNKNOWN)
    model.run_for(2 * HOUR, poll_seconds=600)
    assert isinstance(model.state.stage, Ready)
    model.quota = quota
    model.update_screen(focus=Focus.INPUT)
    model.run_for(60)
    assert (model.actions, model.status.state) == ([], SessionState.WAITING)


@RESTRICTED_QUOTAS
def test_countdown_of_deferred_session_is_stopped_without_cancelling_resume(quota):
    model = build_limited_model(quota)
    model.auto_continue = AutoContinueState.COUNTING
    model.run_for(60)
    assert (model.actions, model.status.state) == ([Key.STOP_COUNTDOWN], SessionState.WAITING)
    model.quota = Quota()
    model.run_for(2 * HOUR, poll_seconds=600)
    assert len(model.accepted) == 1


def test_countdown_of_admitted_session_keeps_running():
    model = build_limited_model(Quota((WEEKLY_WINDOW,), {"seven_day": 10}))
    model.auto_continue = AutoContinueState.COUNTING
    model.run_for(HOUR, poll_seconds=600)
    assert (model.actions, model.status.reason) == ([], Reason.AUTO_CONTINUE_FIRST)


@pytest.mark.parametrize(
    ("changes", "is_blocking"),
    [
        ({}, True),
        ({"is_delayed": False}, True),
        ({"status": Status(SessionState.RESUMING)}, True),
        ({"status": Status(SessionState.HELD)}, True),
        ({"status": Status(SessionState.WAITING, None, NOW + HOUR + 180)}, True),
        ({"status": Status(SessionState.WAITING, Reason.ORDER)}, True),
        ({"status": Status(SessionState.WAITING, None, NOW + 50 * HOUR)}, False),
        ({"status": Status(SessionState.WATCHING)}, False),
        ({"status": Status(SessionState.NEEDS_USER)}, False),
        ({"status": Status(SessionState.CANCELLED)}, False),
        ({"status": Status(SessionState.GIVEN_UP)}, False),
        ({"is_stalled": True}, False),
    ],
)
def test_resume_waits_only_for_active_predecessor(changes, is_blocking):
    model = build_limited_model(Quota(predecessors=(replace(WORKING, **changes),)))
    model.run_for(2 * HOUR, poll_seconds=600)
    expected = (0, Reason.ORDER, "billing") if is_blocking else (1, None, None)
    assert (len(model.accepted), model.status.reason, model.status.subject) == expected


@pytest.mark.parametrize("is_delayed", [False, True])
@pytest.mark.parametrize("message_kind", ["error retry", "follow-up"])
def test_message_that_follows_no_limit_waits_only_for_delayed_predecessor(message_kind, is_delayed):
    model = Model()
    model.quota = Quota(predecessors=(replace(WORKING, is_delayed=is_delayed),))
    model.add_stop(StopKind.ERROR) if message_kind == "error retry" else model.queue_messages("tests")
    model.run_for(600)
    assert len(model.accepted) == (not is_delayed)


def test_lifted_limit_is_tried_once_for_each_change():
    model = build_limited_model(Quota())
    for expected_count in (1, 2):
        model.run_for(60)
        lifted_at = model.now
        for _ in range(5):  # Later readings show room too, and the API still refuses this session.
            report_usage(model, 10, lifted_at)
            model.run_for(60)
        assert len(model.submit_times) == expected_count
        assert model.submit_times[-1] < lifted_at + 10
    model.run_for(HOUR, poll_seconds=600)
    assert (len(model.submit_times), len(model.accepted)) == (3, 1)


def test_first_reading_with_room_is_tried_once():
    model = build_limited_model(Quota())
    for _ in range(5):
        model.run_for(60)
        report_usage(model, 10)
    assert len(model.submit_times) == 1


@pytest.mark.parametrize(
    ("cause", "kind", "percent", "delay_seconds"),
    [
        pytest.param(StopCause.FIVE_HOUR_LIMIT, WindowKind.FIVE_HOUR, 10, 1, id="concurrent with the stop"),
        pytest.param(StopCause.FIVE_HOUR_LIMIT, WindowKind.FIVE_HOUR, 99, 60, id="nearly full"),
        pytest.param(StopCause.FIVE_HOUR_LIMIT, WindowKind.FIVE_HOUR, 100, 60, id="full"),
        pytest.param(StopCause.WEEKLY_LIMIT, WindowKind.FIVE_HOUR, 10, 60, id="other window"),
        pytest.param(StopCause.OPUS_LIMIT, WindowKind.SEVEN_DAY, 10, 60, id="model limit"),
    ],
)
def test_reading_that_shows_no_lift_starts_nothing(cause, kind, percent, delay_seconds):
    model = build_limited_model(Quota(), cause=cause)
    model.run_for(delay_seconds)
    report_usage(model, percent, kind=kind)
    model.run_for(600)
    assert (model.actions, model.status.state) == ([], SessionState.WAITING)
