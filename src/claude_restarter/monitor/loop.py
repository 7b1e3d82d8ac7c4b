"""The one loop of every session: poll, observe, decide, store, execute, notify."""

import math
import time
from collections.abc import Callable
from copy import replace
from typing import Any

from msgspec.structs import asdict

from claude_restarter import paths
from claude_restarter.claude.tracking import TurnState
from claude_restarter.config import Config
from claude_restarter.formatting import DAY_SECONDS, HOUR_SECONDS
from claude_restarter.monitor import control, mod, peers, record_updates, supervisor
from claude_restarter.monitor.backend import ActionResult, Backend, MonitorContext, ObservationResult
from claude_restarter.monitor.checks import CheckRunner
from claude_restarter.monitor.control import ControlChannel, ControlReader, Reply
from claude_restarter.monitor.discovery import has_finished
from claude_restarter.monitor.quota import QuotaTracker
from claude_restarter.monitor.report import archive_sessions
from claude_restarter.monitor.reporter import Reporter
from claude_restarter.monitor.session_store import SessionStore
from claude_restarter.monitor.texts import format_reason
from claude_restarter.monitor.transcripts import has_transcript
from claude_restarter.monitor.views import SessionView, build_view
from claude_restarter.policy.decision import Decision, decide_action, get_request_result
from claude_restarter.policy.follow_ups import pause_queue
from claude_restarter.policy.observation import Observation, ServiceState, SharedState
from claude_restarter.policy.reasons import Event, LogEvent, Reason, SessionState
from claude_restarter.policy.state import (
    TASK_MESSAGE_ID,
    Action,
    Cancelled,
    ClaimResumeSlot,
    InputState,
    PolicyState,
    Ready,
    Report,
    Sent,
    Status,
    StopMonitoring,
    Typing,
)
from claude_restarter.policy.timeline import Activity, append_mark
from claude_restarter.policy.transitions import set_stage
from claude_restarter.store import sessions
from claude_restarter.store.config_file import ConfigFile, PatternMatcher
from claude_restarter.store.records import SessionRecord, Target
from claude_restarter.store.sessions import Lifecycle
from claude_restarter.system.desktop import SleepInhibitor
from claude_restarter.system.polling import Poller, PollSources, WatchedPath

MAX_POLL_INTERVAL_SECONDS = 5  # A changed config and the end of a suspend are noticed within this time.
TURN_END_POLL_SECONDS = 0.5  # While a queued message waits for the end of a turn.
SHUTDOWN_GRACE_SECONDS = 1
KEEP_AWAKE_SECONDS = 6 * HOUR_SECONDS
PRUNE_INTERVAL_SECONDS = DAY_SECONDS
_POLLED_REASONS = (Reason.ORDER, Reason.DEPENDENCY, Reason.QUEUE_IN_EDITOR)  # They can end by the death of a process.


class Monitor:
    """Applies the policy to the session `record`, and is the only writer of that record.

    `recorded_at` is when an earlier process last stored the record, if one did.
    """

    def __init__(
        self,
        record: SessionRecord,
        channel: ControlChannel | None,
        config_file: ConfigFile,
        recorded_at: float | None = None,
    ) -> None:
        self.record, self.state, self.reporter = record, record_updates.restore_state(record), Reporter(record.id)
        self.control = ControlReader(record.id, channel, recorded_at)
        self.store = SessionStore(record.conversation_id, self.reporter.log_warning_once)
        self._config_file, self._quota_tracker = config_file, QuotaTracker(self.reporter.log_warning_once)
        self._matcher = PatternMatcher(self.config.custom_patterns, self.reporter.log_warning_once)
        self._poller, self._conversation_lock = Poller(), peers.ConversationLock()
        self._sleep_inhibitor = SleepInhibitor(self.reporter.log_warning_once)
        self._check_runner = CheckRunner()
        self._observed_conversation_id: str | None = None
        self._has_message = False  # The quota matters only while a message is pending.
        self._pending_marker: tuple[str, bool] | None = None
        self._is_observation_due, self._last_result = True, ActionResult.EXECUTED
        self._prune_at = time.time() + PRUNE_INTERVAL_SECONDS  # The entry points prune at their start.
        for problem in config_file.problems:
            self.reporter.log_line(problem)

    @property
    def config(self) -> Config:
        """The current settings."""
        return self._config_file.config

    @property
    def view(self) -> SessionView:
        """The session as it is shown now."""
        return build_view(self.record, sum(each.id not in self.state.delivered_ids for each in self.store.queue))

    def run_loop(self, backend: Backend) -> bool:
        """Run until `backend` is finished. Return True if the policy stopped the monitoring before that."""
        try:
            while not backend.is_finished(self.state):
                should_observe = self._poll_sources(backend) and not backend.is_finished(self.state)
                report = backend.observe_session(self._build_context()) if should_observe else None
                if report and isinstance(self._run_step(backend, report), StopMonitoring):
                    return True
            return False
        except Exception as error:
            self.reporter.log_exception(error)
            raise
        finally:
            self.record = replace(self.record, **asdict(backend.process_details))

    def run_loop_with_restarts(self, backend: Backend) -> bool:
        """Run the loop again after each exception, so that one unexpected screen does not end the monitoring."""
        while True:
            try:
                return self.run_loop(backend)
            except Exception:  # `run_loop` has logged it.
                time.sleep(MAX_POLL_INTERVAL_SECONDS)

    def switch_target(self, target: Target) -> None:
        """Continue the session in `target`. What was being typed has gone with the previous one."""
        state = replace(self.state, input=InputState())
        self.state = set_stage(state, Ready(time.time())) if isinstance(state.stage, Typing) else state
        self.record, self._is_observation_due = replace(self.record, target=target, input_checkpoint=None), True

    def complete_launch(self, record: SessionRecord) -> None:
        """Continue as `record`, whose Claude Code has just been started for the task, and is sent the queue."""
        state, status = self.state, Status(SessionState.RESUMING, Reason.LAUNCHING)
        self.state = PolicyState(
            status, launched_at=time.time(), is_forced=state.is_forced, is_delayed=state.is_delayed, seed=state.seed
        )
        self.record, self._is_observation_due = replace(record, task=None, status=status), True
        self.store.save_record(self.record)

    def fail_launch(self, problem: str) -> None:
        """Keep the task until `now`, because `problem` kept its Claude Code from starting."""
        status = Status(SessionState.NEEDS_USER, Reason.LAUNCH_FAILED, subject=problem)
        self.state = pause_queue(replace(self.state, is_unattended=False), TASK_MESSAGE_ID, status, 0)
        self._is_observation_due = True

    def close(self, lifecycle: Lifecycle | None) -> None:
        """Release the session, and leave its record in `lifecycle`, or delete it for None."""
        self.release_resources()
        self.record = replace(self.record, timeline=append_mark(self.record.timeline, Activity.IDLE, time.time()))
        if lifecycle is None:
            archive_sessions([replace(self.view, updated_at=time.time())])
        self.store.close_record(self.record, lifecycle)
        self.control.close_channel()
        has_queue = self.store.queue and not self.record.task
        if self.record.conversation_id and lifecycle in (None, Lifecycle.ENDED) and not has_queue:
            mod.set_pending_marker(self.record.conversation_id, bool(peers.list_peer_records(self.record)))
        peers.notify_peers(self.record)
        self.reporter.notifier.flush()

    def close_after_uninstall(self) -> None:
        """Keep the record only for `attach` to a private pane, and for a cancel, which a new `install` would forget."""
        resume = self.record.pending_resume if isinstance(self.state.stage, Cancelled) else None
        is_needed = resume or (self.record.pane and self.record.pane.is_private)
        status = Status(SessionState.DISABLED, Reason.UNINSTALLED)
        self.record = replace(self.record, pending_resume=resume, status=status, input_checkpoint=None)
        self.close(Lifecycle.OPEN if is_needed else None)

    def close_after_exit(self, is_abnormal: Callable[[], bool]) -> None:
        """Close after Claude Code's exit. If that `is_abnormal` and work is left, the session shows as interrupted."""
        # At a shutdown Claude Code can exit first. Our own signal then follows, and the record must still exist.
        time.sleep(SHUTDOWN_GRACE_SECONDS)
        queued_count = self.view.queued_count
        record = self.record = record_updates.apply_final_transcript(self.record, queued_count)
        is_interrupted = is_abnormal() and (record.has_open_work or queued_count > 0)
        supervisor.remove_server_directory(record)
        if has_finished(record, queued_count) and record.pane and not (record.instance and record.instance.is_visible):
            self.close_with_outcome(Reason.RUN_FINISHED)  # The user has not seen that yet.
        elif queued_count and record.restart.program and not has_transcript(record):  # Only `resume` can open it.
            self.record = record_updates.clear_process(record)
            if self.state.launched_at is not None:
                self.report_interruption(LogEvent.EXITED_AT_LAUNCH, Reason.ENDED_QUEUED)
            self.close(Lifecycle.INTERRUPTED)
        elif is_interrupted:
            self.reporter.log_line("Claude Code or its pane exited; claude-restarter status shows how to resume it")
            self.record = record_updates.clear_process(record)
            self.close(Lifecycle.INTERRUPTED)
        else:
            if record.is_mid_turn and not record.is_complete:
                self.reporter.log_line("Claude Code exited, so nothing will be resumed")
            self.store.save_record(record)  # A task that comes after it reads `is_complete` from the deletion.
            self.close(None)

    def close_with_outcome(self, outcome: Reason, reports: tuple[Report, ...] = ()) -> None:
        """Close, notify of `reports`, and keep the record to show `outcome`."""
        is_logged = outcome is Reason.RUN_FINISHED and self.record.last_event is Event.FINISHED
        record = record_updates.clear_process(record_updates.append_history(self.record, reports))
        status, is_complete = Status(SessionState.ENDED, outcome), outcome is Reason.RUN_FINISHED
        self.record = replace(record, status=status, pending_resume=None, is_complete=is_complete)
        self.store.save_record(self.record)
        if not is_logged or record.denied_tools:
            self.reporter.log_line(format_reason(self.view))
        self.reporter.send_notifications(self.view, reports, self.config)
        self.close(Lifecycle.ENDED)

    def report_interruption(self, log_event: LogEvent, reason: Reason) -> None:
        """Log `log_event`, and notify that the session is interrupted for `reason`, which the user cannot have seen."""
        reports = (Report(log_event, Event.NEEDS_USER),)
        view = replace(self.view, status=Status(SessionState.INTERRUPTED, reason))
        self.reporter.log_decision(view, view, reports)
        self.reporter.send_notifications(view, reports, self.config)

    def release_resources(self) -> None:
        """Release everything but the control channel, with which another `Monitor` of this process can continue."""
        self._sleep_inhibitor.set_active(False)
        self._conversation_lock.acquire(None)
        self._check_runner.apply_follow_up(None, self.record)

    def _poll_sources(self, backend: Backend) -> bool:
        """Wait for the backend's sources and our own. Return whether to observe the session."""
        context = self._build_context()
        redraw_at, sources = backend.show_status(context), backend.get_poll_sources(context)
        database = WatchedPath(paths.get_database_file())
        own_paths = [*self.control.list_watched_paths(), *map(WatchedPath, self._config_file.candidate_paths), database]
        own_paths += self._quota_tracker.list_watched_paths() if self._depends_on_quota() else []
        own_paths = list(dict.fromkeys(own_paths))
        own_descriptors = [self.control.channel.listener.descriptor] if self.control.channel else []
        deadline = min(sources.deadline, redraw_at, self._get_own_deadline(), self._prune_at)
        changed_paths = self._poller.wait_for_change(
            PollSources(
                [*sources.paths, *own_paths], [*sources.descriptors, *own_descriptors], deadline, sources.dispatcher
            ),
            min(MAX_POLL_INTERVAL_SECONDS, context.poll_interval_seconds),
        )
        if time.time() >= self._prune_at:
            self._prune_at = time.time() + PRUNE_INTERVAL_SECONDS
            supervisor.prune_store()
        events = [
            self._is_observation_due,
            self.control.read_commands(),
            self._reload_config(),
            self._poller.has_clock_jumped(),
            self._check_runner.get_exit_code() is not None,
            self.store.queue_hold is Reason.QUEUE_IN_EDITOR,  # An editor that is killed changes no file.
            self.store.retry_write(self.record),
            self._poll_quota(not changed_paths.isdisjoint(own_paths)),
        ]
        self._is_observation_due = False
        self._update_sleep_inhibitor()
        has_event = any(events)
        return backend.handle_poll(context, changed_paths.intersection(sources.paths), has_event) or has_event

    def _poll_quota(self, has_file_changed: bool) -> bool:
        """Return whether the quota has changed. A predecessor's death changes no file, so that is polled."""
        is_due = has_file_changed or self.state.status.reason in _POLLED_REASONS
        return self._depends_on_quota() and is_due and self._quota_tracker.refresh_quota(self.record)

    def _depends_on_quota(self) -> bool:
        return self._has_message and not isinstance(self.state.stage, Cancelled)

    def _run_step(self, backend: Backend, report: ObservationResult) -> Action:
        """Decide on `report`, and store, execute and report the result. Return the action."""
        previous_state, previous_view = self.state, self.view
        observation, token = self._complete_observation(backend, report)
        state, action = self._decide_action(observation)
        record = record_updates.apply_state(self.record, state, report)
        if not self._store_decision(record, state) and self._requires_committed_claim(state):
            observation = _replace_shared(observation, can_claim=False)
            state, action = self._decide_action(observation)
            record = record_updates.apply_state(self.record, state, report)
        self.state, self.record = state, record
        self._last_result = backend.execute_action(action, self.config)
        self._check_runner.apply_follow_up(state.follow_up, record)
        self.record = replace(record, **asdict(backend.process_details))
        if self.record != record:
            self.store.save_record(self.record)
        self._is_observation_due |= self.store.can_claim and not observation.shared.can_claim
        self._is_observation_due |= self._last_result is ActionResult.NOT_EXECUTED
        self._update_pending_marker()
        self._report_step(previous_state, previous_view, observation, action, token)
        return action

    def _complete_observation(self, backend: Backend, report: ObservationResult) -> tuple[Observation, str]:
        """Return the observation with what other processes contribute, and the token of its request."""
        observation, conversation = report.observation, report.conversation
        self.record = record_updates.apply_observation(replace(self.record, **asdict(backend.process_details)), report)
        if conversation.id and conversation.id != self._observed_conversation_id:
            self._observed_conversation_id = conversation.id
            supervisor.delete_interrupted_sessions(conversation.id)
        queue = self.store.refresh_queue(conversation)
        snapshot, task = observation.snapshot, self.record.task
        self._has_message = bool(queue or task or snapshot.stop or self.state.pending_resume)
        if self._has_message:
            self._quota_tracker.refresh_quota(self.record)
        needs_peers = (
            (queue and not task) or self.state.pending_resume or snapshot.stop or snapshot.turn is TurnState.ELSEWHERE
        )
        instances = peers.find_peers(self.record, conversation.transcript) if needs_peers else ()
        self._is_observation_due = self.control.read_commands()  # A `cancel` that came during the observation counts.
        request, token = self.control.requests.pop(0) if self.control.requests else (None, "")
        shared = SharedState(
            queued_messages=(task.message,) if task else queue if observation.accepts_messages else (),
            queue_hold=self.store.queue_hold,
            check_exit_code=self._check_runner.get_exit_code(),
            instance=replace(peers.build_instance(self.record), is_working=False, pending_resume=None),
            peers=instances,
            countdown_stopped_at=peers.get_countdown_stop_time(self.record.conversation_id) if needs_peers else 0,
            quota=self._quota_tracker.quota,
            service_state=self.control.service_state,
            request=request,
            can_claim=self.store.can_claim or self._is_task_unstored(),
        )
        is_undelivered = observation.is_input_undelivered or self._last_result is ActionResult.NOT_EXECUTED
        clock_jump_seconds = self._poller.take_clock_jump()
        observation = replace(observation, is_input_undelivered=is_undelivered, clock_jump_seconds=clock_jump_seconds)
        return replace(observation, shared=shared), token

    def _decide_action(self, observation: Observation) -> Decision:
        """Ask the policy. Nothing is typed or sent without a resume slot and the conversation's lock."""
        state, action = decide_action(self.state, observation, time.time(), self.config)
        if isinstance(action, ClaimResumeSlot):
            observation = _replace_shared(observation, resume_slot=sessions.claim_resume_slot(time.time()))
            state, action = decide_action(self.state, observation, time.time(), self.config)
        is_sending = isinstance(state.stage, Ready | Typing | Sent)
        if self._conversation_lock.acquire(self.record.conversation_id if is_sending else None):
            return state, action
        observation = replace(observation, blocking_reason=Reason.CONVERSATION_LOCKED)
        return decide_action(self.state, observation, time.time(), self.config)

    def _requires_committed_claim(self, state: PolicyState) -> bool:
        """Return whether `state` types or sends a queued message, which unlike a resume must be stored first."""
        is_typed_or_sent = isinstance(state.stage, Typing | Sent) and not isinstance(self.state.stage, Sent)
        return state.follow_up is not None and is_typed_or_sent and not self._is_task_unstored()

    def _is_task_unstored(self) -> bool:
        """Return whether this is a `run` whose task only this process has, so that it needs no claim."""
        return bool(self.record.task and self.record.headless) and not self.store.has_saved

    def _store_decision(self, record: SessionRecord, state: PolicyState) -> bool:
        """Store the result of a decision before its action is executed, so that a successor knows of that action."""
        is_stopping = any(report.log_event is LogEvent.STOPPING_COUNTDOWN for report in state.reports)
        if record.conversation_id and is_stopping and not isinstance(state.stage, Cancelled):
            peers.mark_countdown_stopped(record.conversation_id)
        claim = None
        if state.follow_up and isinstance(state.stage, Sent) and not isinstance(self.state.stage, Sent):
            claim = self.store.build_claim(state.follow_up.message.id, state.stage.at)
        return self.store.save_record(record, state.delivered_ids, claim)

    def _report_step(
        self,
        previous_state: PolicyState,
        previous_view: SessionView,
        observation: Observation,
        action: Action,
        token: str,
    ) -> None:
        view = self.view
        if observation.shared.request:
            result = get_request_result(previous_state, self.state, observation, action)
            blocking_reason = format_reason(view) if view.state in (SessionState.HELD, SessionState.DISABLED) else ""
            control.send_reply(token, Reply(result, not self.store.has_failed_write, blocking_reason))
        if observation.shared.peers and view != previous_view:
            peers.notify_peers(self.record)
        self.reporter.log_decision(previous_view, view, self.state.reports)
        if self.control.service_state is ServiceState.ENABLED:
            self.reporter.send_notifications(view, self.state.reports, self.config)
        self._update_sleep_inhibitor()

    def _build_context(self) -> MonitorContext:
        is_turn_awaited = self.store.queue and self.state.status.state in (SessionState.WORKING, SessionState.RESUMING)
        interval_seconds = min(
            self.config.poll_interval_seconds, TURN_END_POLL_SECONDS if is_turn_awaited else math.inf
        )
        has_request = bool(self.control.requests)
        return MonitorContext(self.state, self.view, self.config, self._matcher, has_request, interval_seconds)

    def _get_own_deadline(self) -> float:
        """Return the Unix time at which the monitor itself ends a poll; infinity if it need not."""
        now, keep_awake_at = time.time(), (self.state.status.due_at or 0) - KEEP_AWAKE_SECONDS
        if self._is_observation_due or self.control.requests:
            return now
        if self._check_runner.is_active:
            return now + TURN_END_POLL_SECONDS
        is_retrying = self.control.channel is None or self._sleep_inhibitor.is_starting or not self.store.can_claim
        if is_retrying or (self.state.status.reason in _POLLED_REASONS and self.state.status.due_at is None):
            return now + min(MAX_POLL_INTERVAL_SECONDS, self.config.poll_interval_seconds)
        return keep_awake_at if keep_awake_at > now else math.inf

    def _update_pending_marker(self) -> None:
        if conversation_id := self.record.conversation_id:
            is_run = self.record.headless and self.record.instance and self.record.instance.accepts_messages
            marker = conversation_id, bool(self.state.pending_resume or self.store.queue or is_run)
            if marker != self._pending_marker:
                mod.set_pending_marker(*marker)
            self._pending_marker = marker

    def _update_sleep_inhibitor(self) -> None:
        status = self.state.status
        is_due_soon = status.state is SessionState.WAITING and (status.due_at or 0) - time.time() < KEEP_AWAKE_SECONDS
        is_needed = status.state is SessionState.RESUMING or (is_due_soon and status.reason is not Reason.DEPENDENCY)
        self._sleep_inhibitor.set_active(is_needed and self.config.keep_awake)

    def _reload_config(self) -> bool:
        if not self._config_file.reload_if_changed():
            return False
        suffix = "; the last good settings stay" if self._config_file.is_malformed else ""
        for problem in self._config_file.problems:
            self.reporter.log_line(problem + suffix)
        if self._matcher.patterns != self.config.custom_patterns:
            self._matcher = PatternMatcher(self.config.custom_patterns, self.reporter.log_warning_once)
        return True


def _replace_shared(observation: Observation, **changes: Any) -> Observation:
    return replace(observation, shared=replace(observation.shared, **changes))
