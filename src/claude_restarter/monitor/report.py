"""The model behind `report`: the sessions that waited or had queued work in a period, with what each did."""

import math
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import replace

from msgspec import Struct

from claude_restarter.claude.work import has_question
from claude_restarter.monitor import discovery, readings, work
from claude_restarter.monitor.transcripts import get_write_time
from claude_restarter.monitor.views import SessionView, build_view
from claude_restarter.monitor.work import Work
from claude_restarter.policy import forecast, timeline
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import QueuedMessage, Status
from claude_restarter.policy.timeline import UNATTENDED_ACTIVITIES, WORK_ACTIVITIES, Activity, Period
from claude_restarter.store import archive
from claude_restarter.store.database import StoreError
from claude_restarter.store.records import SessionRecord
from claude_restarter.store.sessions import Lifecycle, StoredSession

MARGIN_SECONDS = 1
WORKER_COUNT = 2  # One reads a transcript while another waits for git.


class SessionReport(Struct, frozen=True):
    """One session in a report."""

    view: SessionView
    periods: list[Period]
    work: Work
    queue: tuple[QueuedMessage, ...]
    share_percent: float | None  # Of the cost that its account's readings show for the period.

    @property
    def waited_seconds(self) -> float:
        """How long it waited for a limit, a time or another session."""
        return timeline.sum_seconds(self.periods, Activity.WAITING)

    @property
    def resumed_seconds(self) -> float:
        """How long it worked after a resume."""
        return timeline.sum_seconds(self.periods, Activity.RESUMED)

    @property
    def has_question(self) -> bool:
        """Whether it has finished with a question, which no state shows."""
        return self.view.has_finished and has_question(self.work.last_answer)


def archive_sessions(views: list[SessionView]) -> None:
    """Keep those of `views` that a report can show, before their records are deleted. A failure is ignored."""
    since = time.time() - archive.RETENTION_SECONDS
    exited = [_build_exited_view(view) for view in views if view.updated_at > since and is_reportable(view, since)]
    with suppress(StoreError):
        archive.save_sessions(
            StoredSession(each.record, Lifecycle.ENDED, each.updated_at) for each in exited if each.record
        )


def add_exited_sessions(result: discovery.SessionList, since: float) -> list[SessionView]:
    """Return the sessions in `result`, and those that were exited after `since`. A reopened conversation is one."""
    queue_lengths, views = discovery.load_queues(), list(result.sessions)
    archived = [
        build_view(each.record, queue_lengths.get(each.record.conversation_id or "", 0), updated_at=each.updated_at)
        for each in archive.load_sessions(since)
    ]
    expired = [_build_exited_view(view) for view in result.expired if view.updated_at > since]
    for exited in sorted([*archived, *expired], key=lambda view: -view.updated_at):
        index = next((index for index, view in enumerate(views) if _is_successor(view, exited)), None)
        if index is None:
            views.append(replace(exited, is_exited=True))
        elif (earlier := exited.record) and (successor := views[index].record):
            marks = tuple(sorted((*earlier.timeline, *successor.timeline), key=lambda mark: mark.at))
            conversation_ids = (*earlier.conversation_ids, *successor.earlier_conversation_ids)
            successor = replace(successor, timeline=marks, earlier_conversation_ids=conversation_ids)
            views[index] = replace(views[index], record=successor)
    return views


def is_reportable(view: SessionView, since: float) -> bool:
    """Return whether `view` has waited, was resumed or has had queued work since the Unix time `since`."""
    has_queue = (view.queued_count or view.is_task) and (not view.is_over or view.updated_at >= since)
    periods = list_session_periods(view, since)
    is_blocked = view.pending_resume is not None and any(period.activity is Activity.BLOCKED for period in periods)
    return bool(has_queue or is_blocked or any(period.activity in UNATTENDED_ACTIVITIES for period in periods))


def build_reports(views: list[SessionView], since: float) -> list[SessionReport]:
    """Return the report of each of `views` since the Unix time `since`, with those that need the user first."""
    max_bytes, shares = min(work.MAX_SESSION_BYTES, work.MAX_TOTAL_BYTES // max(len(views), 1)), _load_shares(since)

    def build_report(view: SessionView) -> SessionReport:
        periods, record = list_session_periods(view, since), view.record
        percents = [shares[each] for each in (record.conversation_ids if record else ()) if each in shares]
        return SessionReport(
            view,
            periods,
            work.load_work(record, periods, _get_time_range(view, record, since), max_bytes) if record else Work(),
            discovery.load_queue(view.conversation_id) if view.conversation_id and view.queued_count else (),
            sum(percents) if percents else None,
        )

    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        reports = list(pool.map(build_report, views))
    return sorted(reports, key=lambda each: (not each.view.needs_user, not each.has_question, each.view.has_finished))


def list_session_periods(view: SessionView, since: float) -> list[Period]:
    """Return the periods of `view` that last beyond the Unix time `since`."""
    if view.record is None or not view.record.timeline:
        return []
    return timeline.list_periods(view.record.timeline, since, _get_end_time(view, view.record))


def _get_time_range(view: SessionView, record: SessionRecord, since: float) -> tuple[float, float]:
    """Return the Unix times between which the transcript is this session's work in a report from `since`."""
    started_at = min([record.started_at, *(mark.at for mark in record.timeline[:1])]) - MARGIN_SECONDS
    work_starts = [each.start for each in list_session_periods(view, since) if each.activity in WORK_ACTIVITIES]
    ended_at = max(view.updated_at, _get_end_time(view, record)) + MARGIN_SECONDS if record.timeline else math.inf
    return max(started_at, min([since, *work_starts])), ended_at if view.is_over else math.inf


def _get_end_time(view: SessionView, record: SessionRecord) -> float:
    """A crash leaves no mark. A turn then lasted until its transcript was last written, and a wait until it was due."""
    if not view.is_over:
        return time.time()
    if record.timeline[-1].activity in WORK_ACTIVITIES and view.state is SessionState.INTERRUPTED:
        return max([view.updated_at, *map(get_write_time, work.list_transcripts(record))])
    due_at = record.status.due_at if view.state is SessionState.INTERRUPTED else None
    return min(due_at or view.updated_at, time.time())


def _build_exited_view(view: SessionView) -> SessionView:
    """Return `view` as the archive has it: ended, and with an end to its last period."""
    if (record := view.record) is None:
        return view
    reason = Reason.EXITED_FINISHED if record.is_complete and not view.queued_count else Reason.EXITED_UNFINISHED
    status = Status(SessionState.ENDED, Reason.TASK_REMOVED if view.is_task else reason)
    status = view.status if view.state is SessionState.ENDED else status
    ended_at = _get_end_time(view, record) if view.is_over and record.timeline else view.updated_at
    record = replace(record, status=status, timeline=timeline.append_mark(record.timeline, Activity.IDLE, ended_at))
    return replace(view, status=status, record=record, updated_at=max(ended_at, view.updated_at))


def _is_successor(view: SessionView, exited: SessionView) -> bool:
    is_current = view.status.reason is not Reason.SUPERSEDED
    return is_current and view.record is not None and exited.conversation_id in view.record.conversation_ids


def _load_shares(since: float) -> dict[str, float]:
    """Return each conversation's percentage of its account's cost since the Unix time `since`."""
    shares, now = defaultdict[str, float](float), time.time()
    for usage in readings.load_usage(now, now - since):
        metered = [each for each in usage.readings if each.at >= since and each.windows and each.cost_usd]
        for share in forecast.divide_cost(metered):
            shares[share.reading.conversation_id] += share.percent
    return dict(shares)
