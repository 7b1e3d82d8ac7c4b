"""The periods in which a session worked and waited."""

from claude_restarter.claude.tracking import TurnState
from claude_restarter.policy.reasons import SessionState
from claude_restarter.policy.state import PolicyState, Status
from claude_restarter.policy.timeline import (
    MAX_MARK_COUNT,
    Activity,
    Mark,
    append_mark,
    list_periods,
    update_timeline,
)
from support.model import Model

WORKING = PolicyState(Status(SessionState.WORKING))


def run_with_timeline(model, timeline, seconds):
    deadline = model.now + seconds
    while model.now < deadline:
        model.run_step()
        timeline = update_timeline(timeline, model.state, 0, 0, model.now)
        model.now += 1
    return timeline


def test_queue_after_resume_counts_as_resumed_work_until_user_types():
    model, timeline = Model(), ()
    model.add_stop(resets_in=10)
    model.queue_messages("first")
    for _ in range(2):
        timeline = run_with_timeline(model, timeline, 200)
        model.turn = TurnState.ENDED
    model.turn = TurnState.WORKING
    timeline = run_with_timeline(model, timeline, 5)
    model.turn = TurnState.ENDED
    model.queue_messages("second")
    timeline = run_with_timeline(model, timeline, 30)
    expected = [Activity.WAITING, Activity.RESUMED, Activity.IDLE, Activity.WORKING, Activity.QUEUED]
    assert [mark.activity for mark in timeline] == expected


def test_late_observation_dates_turn_by_transcript():
    timeline = update_timeline((), WORKING, 100, 103, 105)
    assert update_timeline(timeline, PolicyState(), 100, 200, 205) == (Mark(100, "working"), Mark(200, "idle"))


def test_period_that_reaches_into_range_counts_whole():
    timeline = Mark(0, Activity.WORKING), Mark(10, Activity.WAITING), Mark(90, Activity.IDLE), Mark(95, Activity.QUEUED)
    assert [(each.start, each.end) for each in list_periods(timeline, 50, 100)] == [(10, 90), (95, 100)]


def test_marks_are_bounded_and_ordered_when_clock_is_set_back():
    timeline = append_mark((Mark(50, Activity.WAITING),) * MAX_MARK_COUNT, Activity.IDLE, 20)
    assert (len(timeline), timeline[-1]) == (MAX_MARK_COUNT, Mark(50, Activity.IDLE))
