"""Convert between a session's stored record and the state and observations of its monitor."""

import random
import time
from copy import replace
from itertools import takewhile

from claude_restarter.claude.transcript import RecordKind
from claude_restarter.monitor.backend import ObservationResult
from claude_restarter.monitor.conversation import ConversationTracker
from claude_restarter.policy.input_box import build_checkpoint, restore_checkpoint
from claude_restarter.policy.observation import TerminalState
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import PermissionPrompt, PolicyState, Report
from claude_restarter.policy.timeline import Activity, update_timeline
from claude_restarter.store.records import HistoryEntry, InstanceInfo, SessionRecord

MAX_HISTORY_LENGTH = 50
MAX_CONVERSATION_COUNT = 20


def restore_state(record: SessionRecord) -> PolicyState:
    """Return the state with which a monitor continues from `record`, without repeating a notification."""
    events = takewhile(lambda event: event is not Event.RESUMED, (entry.event for entry in reversed(record.history)))
    is_prompt_notified = record.status.reason is Reason.PERMISSION and record.last_event is Event.NEEDS_USER
    is_paused = record.status.state is SessionState.NEEDS_USER
    state = PolicyState(
        pending_resume=record.pending_resume,
        limit_count=record.limit_count,
        typed_at=record.typed_at,
        is_forced=record.is_forced,
        is_delayed=record.is_delayed,
        queue_failure=record.queue_failure,
        is_complete=record.is_complete,
        is_used=bool(record.history),
        notified_events=frozenset(events if record.pending_resume or is_paused else ()),
        permission_prompt=PermissionPrompt(None, time.time(), is_notified=True) if is_prompt_notified else None,
        seed=random.getrandbits(32),
    )
    return restore_checkpoint(state, record.input_checkpoint) if record.input_checkpoint else state


def apply_observation(record: SessionRecord, report: ObservationResult) -> SessionRecord:
    """Return `record` with the conversation and the instance that `report` shows."""
    observation, conversation = report.observation, report.conversation
    instance = InstanceInfo(
        pid=conversation.pid or record.pid,
        is_visible=observation.terminal is TerminalState.ATTACHED,
        used_at=max(record.started_at, conversation.used_at),
        accepts_messages=observation.accepts_messages,
        identity=conversation.process_identity if conversation.pid else None,
    )
    has_switched = conversation.id and record.conversation_id and conversation.id != record.conversation_id
    return replace(
        record,
        earlier_conversation_ids=(
            tuple(record.conversation_ids[-MAX_CONVERSATION_COUNT:])
            if has_switched
            else record.earlier_conversation_ids
        ),
        cwd=conversation.cwd if conversation.cwd and not record.headless else record.cwd,
        conversation_id=conversation.id or record.conversation_id,
        name=conversation.name if conversation.pid else record.name,
        instance=instance,
    )


def apply_state(record: SessionRecord, state: PolicyState, report: ObservationResult) -> SessionRecord:
    """Return `record` with what a successor needs of `state`, the decision on `report`."""
    transcript = report.conversation.transcript
    return replace(
        append_history(record, state.reports),
        timeline=update_timeline(record.timeline, state, transcript.prompted_at, transcript.active_at, time.time()),
        status=state.status,
        pending_resume=state.pending_resume,
        limit_count=state.limit_count,
        typed_at=state.typed_at,
        is_forced=state.is_forced,
        is_delayed=state.is_delayed,
        is_stalled=state.is_stalled,
        is_complete=state.is_complete,
        queue_failure=state.queue_failure,
        input_checkpoint=build_checkpoint(state),
    )


def append_history(record: SessionRecord, reports: tuple[Report, ...]) -> SessionRecord:
    """Return `record` with an entry for each of `reports` that is a notification."""
    entries = [HistoryEntry(report.event, time.time(), report.cause) for report in reports if report.event]
    return replace(record, history=(*record.history, *entries)[-MAX_HISTORY_LENGTH:])


def apply_final_transcript(record: SessionRecord, queued_count: int) -> SessionRecord:
    """Correct `record` after the exit: the last observation can predate the last answer, or take /exit for a turn."""
    tracker = ConversationTracker(record.config_dir, None, 0, record.conversation_id)
    transcript, timeline = tracker.refresh_conversation(None).transcript, record.timeline
    is_answered = transcript.last_record is RecordKind.ANSWER and not transcript.unfinished_stop
    is_complete = is_answered or (record.is_complete and transcript.last_record is RecordKind.NONE)
    if timeline and timeline[-1].activity is Activity.WORKING and transcript.active_at < timeline[-1].at:
        timeline = timeline[:-1]
    return replace(record, is_complete=is_complete and not queued_count, timeline=timeline)


def clear_process(record: SessionRecord) -> SessionRecord:
    """Return `record` without its process, its pane and the text that was being typed there."""
    return replace(record, pid=None, target=None if record.pane else record.target, input_checkpoint=None)
