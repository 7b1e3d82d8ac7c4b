"""When a session worked and waited. The monitor appends a mark at each change, and `report` reads them as periods."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import pairwise

from msgspec import Struct

from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import PolicyState, Status

MAX_MARK_COUNT = 300


class Activity(StrEnum):
    """What a session does during a period. These values are stored, so they must not change."""

    WORKING = "working"  # On a prompt of the user's.
    RESUMED = "resumed"  # On a resume, or on the queue that follows one.
    QUEUED = "queued"  # On a queued message, with no resume before it.
    WAITING = "waiting"
    BLOCKED = "blocked"
    IDLE = "idle"


WORK_ACTIVITIES = (Activity.WORKING, Activity.RESUMED, Activity.QUEUED)
UNATTENDED_ACTIVITIES = (Activity.RESUMED, Activity.QUEUED, Activity.WAITING)
_ACTIVITIES_BY_STATE = {
    SessionState.WAITING: Activity.WAITING,
    SessionState.HELD: Activity.BLOCKED,
    SessionState.NEEDS_USER: Activity.BLOCKED,
    SessionState.GIVEN_UP: Activity.BLOCKED,
}


class Mark(Struct, frozen=True, array_like=True):
    """`activity` began at the Unix time `at`."""

    at: float
    activity: Activity


class Period(Struct, frozen=True):
    """`activity` lasted from the Unix time `start` to `end`."""

    activity: Activity
    start: float
    end: float


def update_timeline(
    timeline: tuple[Mark, ...], state: PolicyState, prompted_at: float, active_at: float, now: float
) -> tuple[Mark, ...]:
    """Return `timeline` with the activity of `state`.

    An observation can be seconds late, so a turn is dated by its transcript: `prompted_at` and `active_at`.
    """
    last = timeline[-1] if timeline else Mark(0, Activity.IDLE)
    activity = _get_activity(timeline, state) or last.activity
    if activity is last.activity:
        return timeline
    recorded_at = prompted_at if activity in WORK_ACTIVITIES else active_at if last.activity in WORK_ACTIVITIES else 0
    is_answered_prompt = activity in WORK_ACTIVITIES and active_at > prompted_at and state.is_unattended
    return append_mark(
        timeline, activity, recorded_at if last.at < recorded_at < now and not is_answered_prompt else now
    )


def append_mark(timeline: tuple[Mark, ...], activity: Activity, at: float) -> tuple[Mark, ...]:
    """Return `timeline` with `activity` from the Unix time `at`. The marks stay in order if the clock does not."""
    return (*timeline, Mark(max([at, *(mark.at for mark in timeline[-1:])]), activity))[-MAX_MARK_COUNT:]


def list_periods(timeline: Sequence[Mark], since: float, end: float) -> list[Period]:
    """Return, whole, the periods that are not idle and last beyond `since`. The last one ends at `end`."""
    marks = append_mark(tuple(timeline), Activity.IDLE, end)
    periods = (Period(mark.activity, mark.at, following.at) for mark, following in pairwise(marks))
    return [period for period in periods if period.activity is not Activity.IDLE and period.end >= since]


def sum_seconds(periods: Sequence[Period], *activities: Activity) -> float:
    """Return the duration of those of `periods` that have one of `activities`."""
    return sum(period.end - period.start for period in periods if period.activity in activities)


def _get_activity(timeline: tuple[Mark, ...], state: PolicyState) -> Activity | None:
    """Return None while a message is being entered, which belongs to the period before it."""
    if not _is_working(state.status):
        is_entering = state.status.state is SessionState.RESUMING
        return None if is_entering else _ACTIVITIES_BY_STATE.get(state.status.state, Activity.IDLE)
    if not (state.is_unattended or state.stage):
        return Activity.WORKING
    boundaries = (Activity.RESUMED, Activity.WORKING)
    previous = next((mark.activity for mark in reversed(timeline) if mark.activity in boundaries), None)
    if state.pending_resume:
        return Activity.RESUMED if state.is_unattended else Activity.WORKING
    return Activity.RESUMED if previous is Activity.RESUMED else Activity.QUEUED


def _is_working(status: Status) -> bool:
    return status.state is SessionState.WORKING or status.reason in (Reason.AWAITING_ANSWER, Reason.CHECK_RUNNING)
