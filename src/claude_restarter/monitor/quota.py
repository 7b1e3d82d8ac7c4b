"""A monitor's view of the quota: its account's windows and limits, the reserve, and the sessions that come first."""

import time
from collections.abc import Callable
from copy import replace

from claude_restarter import paths
from claude_restarter.claude.stops import MODEL_LIMITS, Stop, StopCause, StopKind
from claude_restarter.claude.usage import WindowKind
from claude_restarter.monitor import control, readings
from claude_restarter.policy.forecast import WindowUsage
from claude_restarter.policy.observation import DependencyState, Predecessor, Quota
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.retry import WINDOWS_BY_CAUSE
from claude_restarter.policy.state import Dependency, Status
from claude_restarter.store import messages, quota, sessions
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.database import StoreError
from claude_restarter.store.records import SessionRecord
from claude_restarter.store.sessions import Lifecycle, StoredSession
from claude_restarter.system.polling import WatchedPath

UNRESPONSIVE_SECONDS = 20  # A monitor is replaced, or reopened after a reboot, within this time.
_FAILED_STATES = (SessionState.NEEDS_USER, SessionState.CANCELLED, SessionState.GIVEN_UP, SessionState.ENDED)


class QuotaTracker:
    """Loads the `Quota` of one session. The reserve comes from the user's config, also for a `run` with its own."""

    def __init__(self, log_warning: Callable[[str], None]) -> None:
        self.quota, self._log_warning = Quota(), log_warning
        self._config_file = ConfigFile()
        self._true_since: dict[tuple[str, str], float] = {}  # Monotonic times, by condition and session ID.

    def list_watched_paths(self) -> list[WatchedPath]:
        """Return the files, beside the database, whose change can change `quota`."""
        return [WatchedPath(path) for path in (paths.get_readings_directory(), *self._config_file.candidate_paths)]

    def refresh_quota(self, record: SessionRecord) -> bool:
        """Load `quota` again, and return whether it has changed. If the store fails, the last figures remain."""
        self._config_file.reload_if_changed()
        previous, updated_quota = self.quota, replace(self.quota, predecessors=())
        try:
            updated_quota = replace(updated_quota, predecessors=self._load_predecessors(record))
            windows = readings.load_windows(record.config_dir, record.conversation_id, time.time())
            is_start_task = record.task is not None and record.headless is None
            account_limit = _find_account_limit(record.config_dir, windows) if is_start_task else None
            dependency = self._load_dependency(record)
            updated_quota = replace(updated_quota, windows=windows, dependency=dependency, account_limit=account_limit)
        except StoreError as error:
            self._log_warning(str(error))
        self.quota = replace(updated_quota, reserves=self._config_file.config.reserves)
        return self.quota != previous

    def _load_dependency(self, record: SessionRecord) -> DependencyState:
        """Return how far the session is that the task of `record` comes after."""
        if record.task is None or (after := record.task.message.after) is None:
            return DependencyState.COMPLETE
        members = sessions.load_sessions(sessions.build_members_query([(after.session_id, after.conversation_id)]))[0]
        if sessions.has_dependency_finished(record.id):
            return DependencyState.COMPLETE
        # After a crash, or a `claude --resume` elsewhere, another session may have the conversation.
        members = [each for each in members if each.record.id == after.session_id or each.lifecycle is Lifecycle.OPEN]
        states = [self._get_dependency_state(each, after) for each in members]
        return next((each for each in DependencyState if each in states), DependencyState.FAILED)

    def _get_dependency_state(self, stored: StoredSession, after: Dependency) -> DependencyState:
        status = _get_status(stored.record)
        has_left = after.conversation_id not in (None, stored.record.conversation_id)
        if has_left and messages.load_queue(after.conversation_id or ""):  # As after the user's own /clear.
            return DependencyState.FAILED
        if stored.record.is_complete and not stored.queued_count:
            return DependencyState.COMPLETE
        has_failed = status.state in _FAILED_STATES and status.reason is not Reason.PERMISSION
        is_idle = status.state is SessionState.WATCHING and not stored.queued_count  # As after Esc.
        is_gone = self._has_lasted(("idle", stored.record.id), is_idle) | self._is_unresponsive(stored.record)
        has_failed |= status.reason is Reason.SUPERSEDED
        return DependencyState.FAILED if has_failed or is_gone else DependencyState.PENDING

    def _load_predecessors(self, record: SessionRecord) -> tuple[Predecessor, ...]:
        """A session that is not named in the order does not wait for those of another config directory."""
        order = quota.load_order()
        rank = quota.find_rank(order, record.id, record.conversation_id)
        query = sessions.build_members_query([(each.session_id, each.conversation_id) for each in order[:rank]])
        stored_sessions = sessions.load_sessions(query)[0] if rank else []
        records = [each.record for each in stored_sessions if each.lifecycle is not Lifecycle.ENDED]
        return tuple(
            Predecessor(entry.label, _get_status(other), other.is_delayed, self._is_stalled(other))
            for entry in order[:rank]
            for other in records
            if entry.matches(other.id, other.conversation_id)
            and (rank < len(order) or other.config_dir == record.config_dir)
        )

    def _is_stalled(self, record: SessionRecord) -> bool:
        """A task that waits for another session does not hold up the order, which may put that session after it."""
        is_dependent = self._load_dependency(record) is not DependencyState.COMPLETE
        return self._is_unresponsive(record) or record.is_stalled or is_dependent

    def _is_unresponsive(self, record: SessionRecord) -> bool:
        """Return whether `record` has had no monitor, or one that ignores its due time, for `UNRESPONSIVE_SECONDS`."""
        is_overdue = (
            record.status.state is SessionState.WAITING and (record.status.due_at or time.time()) < time.time() - 1
        )
        return self._has_lasted(("unresponsive", record.id), is_overdue or not control.has_monitor(record.id))

    def _has_lasted(self, key: tuple[str, str], is_true: bool) -> bool:
        """Return whether the condition `key`, which `is_true` now, has been true for `UNRESPONSIVE_SECONDS`."""
        if not is_true:
            self._true_since.pop(key, None)
        return is_true and time.monotonic() - self._true_since.setdefault(key, time.monotonic()) > UNRESPONSIVE_SECONDS


def find_window_reset(config_dir: str | None, conversation_id: str | None) -> float | None:
    """Return the Unix time at which the account's current five-hour window resets; None if that is not known."""
    now = time.time()
    windows, stops = readings.load_windows(config_dir, conversation_id, now), _list_account_stops(config_dir)
    times = [each.resets_at for each in windows if each.kind is WindowKind.FIVE_HOUR]
    times += [each.resets_at or 0 for each in stops if WINDOWS_BY_CAUSE.get(each.cause) is WindowKind.FIVE_HOUR]
    return next((each for each in times if each > now), None)


def _find_account_limit(config_dir: str | None, windows: tuple[WindowUsage, ...]) -> Stop | None:
    """Return the limit that resets last, of those that a reading or another session's stop shows."""
    causes = {WindowKind.FIVE_HOUR: StopCause.FIVE_HOUR_LIMIT, WindowKind.SEVEN_DAY: StopCause.WEEKLY_LIMIT}
    stops = [Stop(causes[each.kind], each.observed_at, each.resets_at) for each in windows if each.used_percent >= 100]
    return max([*stops, *_list_account_stops(config_dir)], key=lambda stop: stop.resets_at or 0, default=None)


def _list_account_stops(config_dir: str | None) -> list[Stop]:
    """Return the limits with a reset time that stop sessions of this process's account, for every model."""
    records = (each.record for each in sessions.load_sessions(sessions.STOPPED_SESSIONS)[0])
    stops = (
        each.pending_resume.stop
        for each in records
        if each.pending_resume and each.config_dir == config_dir and readings.shares_provider(each.conversation_id)
    )
    return [each for each in stops if each.kind is StopKind.LIMIT and each.resets_at and each.cause not in MODEL_LIMITS]


def _get_status(record: SessionRecord) -> Status:
    """A session that `resume` is reopening has not been observed yet, and is about to continue."""
    return record.status if record.instance else Status(SessionState.RESUMING)
