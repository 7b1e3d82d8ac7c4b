"""Combination of the screen and Claude Code's files into a `TurnSnapshot`. The files are optional but preferred."""

from collections.abc import Callable
from copy import replace
from datetime import tzinfo
from enum import Enum, auto

from msgspec import Struct

from claude_restarter.claude import patterns
from claude_restarter.claude.banners import build_custom_limit, parse_banner
from claude_restarter.claude.messages import CommandResult
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, Screen
from claude_restarter.claude.stops import Stop, StopCause, StopKind
from claude_restarter.claude.transcript import RecordKind, Transcript, TurnOrigin
from claude_restarter.claude.turn import LastTurn

_STATUS_LAG_SECONDS = 0.5
_MENU_DELAY_SECONDS = 3  # The limit menu opens this soon after its banner. A later dialog was opened by the user.
_POST_STOP_RECORDS = (RecordKind.PROGRESS, RecordKind.ANSWER, RecordKind.INTERRUPT)
_IN_TURN_RECORDS = (RecordKind.PROMPT, RecordKind.PROGRESS)


class TurnState(Enum):
    """The state of the conversation's last turn."""

    WORKING = auto()
    STOPPED = auto()
    ENDED = auto()
    ELSEWHERE = auto()  # Another process has continued the conversation, so this one is outdated.
    OUT_OF_SIGHT = auto()


class Conversation(Struct, frozen=True):
    """The data in Claude Code's session file and transcript. Any field can be missing."""

    id: str | None = None
    cwd: str | None = None
    name: str | None = None
    pid: int | None = None  # The process that runs the conversation.
    process_identity: str | None = None
    status: str | None = None  # idle, busy, shell (a background command runs) or waiting (a dialog is open)
    status_at: float = 0
    has_permission_prompt: bool = False
    is_in_background: bool = False  # ← moved it to another process, which the pane may or may not display.
    is_detached: bool = False  # No terminal displays that process.
    job_id: str | None = None  # The background job that runs it.
    opened_at: float = 0
    rewound_at: float = 0  # When the mod reported that /rewind removed the last turn.
    dropped_at: float = 0  # When the mod reported that a hook refused its message.
    refusal: CommandResult | None = None  # Of a queued slash command that was found to be unknown or built in.
    menu_opened_at: float = 0  # When the mod reported that the limit menu opened, while it is open.
    paused_at: float = 0  # When the mod reported that it ended the turn between two requests.
    transcript: Transcript = Transcript()

    @property
    def pause(self) -> Stop | None:
        """The stop that the mod made, unless a message or another stop has followed it. A side turn does not end it."""
        transcript = self.transcript
        message_at = transcript.prompts[-1][0] if transcript.prompts else transcript.active_at
        is_current = self.paused_at > max(message_at, transcript.stop.at if transcript.stop else 0)
        return Stop(StopCause.PAUSED, self.paused_at, is_recorded=True) if is_current else None

    @property
    def command_result(self) -> CommandResult | None:
        """How the last slash command ended, unless it started a turn or a turn has begun since."""
        result = self.transcript.command_result
        is_refused = self.refusal and self.refusal.at > max(self.transcript.active_at, result.at if result else 0)
        return self.refusal if is_refused else result

    @property
    def used_at(self) -> float:
        """The Unix time when the conversation was opened or last changed its status."""
        return max(self.opened_at, self.status_at)


class TurnSnapshot(Struct, frozen=True):
    """The state of a conversation at one observation. Times are Unix times, or 0 for never."""

    turn: TurnState
    stop: Stop | None = None
    is_answered: bool = False  # The model has responded to the last message.
    has_final_answer: bool = False  # The transcript ends with a response that ends the turn.
    is_rewound: bool = False  # The last turn in the transcript has been removed from the conversation.
    auto_continue: AutoContinueState = AutoContinueState.NONE
    continued_at: float = 0  # When auto-continue started the last turn.
    is_stop_inherited: bool = False  # The stop predates the opening of the conversation, and may have ended.
    is_prompt_aborted: bool = False  # Esc before a response has removed the last message from the screen.
    prompted_at: float = 0
    prompts: tuple[tuple[float, int], ...] = ()
    interrupted_at: float = 0  # When the last turn was interrupted.
    blocked_at: float = 0  # When a hook blocked a prompt, if no turn has begun since.
    status_at: float = 0  # The last status change, which distinguishes consecutive permission prompts.
    has_transcript: bool = False  # The transcript contains a turn.
    screen: Screen | None = None  # None for `claude -p`.
    command_result: CommandResult | None = None

    @property
    def last_message_at(self) -> float:
        """When the last turn began that is no side turn."""
        return self.prompts[-1][0] if self.prompts else 0


class TurnTracker:
    """Produces the snapshots of one pane, and keeps the state that a single capture does not show."""

    def __init__(self, implicit_stop: Stop | None = None, now: float = 0, is_reopened: bool = False) -> None:
        """Start at `now` with a known `implicit_stop`. `is_reopened` means a resume without a new prompt."""
        self._implicit = _ImplicitStopTracker(implicit_stop, now)
        self._is_reopened = is_reopened
        self._first_turn: str | None = None
        self._outdated = _OutdatedProcessTracker()
        self._last_activity: tuple[float, str | None] = 0, None  # `Transcript.active_at`, and the prompt shown then.

    def take_snapshot(
        self,
        screen: Screen,
        conversation: Conversation,
        now: float,
        zone: tzinfo | None,
        matches_custom: Callable[[str], bool],
    ) -> TurnSnapshot:
        """Combine `screen` and `conversation` at `now`. `matches_custom` tests a text against `customPatterns`."""
        if pause := conversation.pause:  # The transcript has no record of it.
            conversation = replace(conversation, transcript=replace(conversation.transcript, unresolved_stop=pause))
        screen = _reconcile_screen(screen, conversation)
        transcript = conversation.transcript
        is_working = _is_working(screen, conversation, bool(self._implicit.stop))
        auto_continue = _get_auto_continue_state(screen, conversation)
        if self._outdated.update_state(screen.turn, conversation, is_working, now):
            return TurnSnapshot(TurnState.ELSEWHERE, auto_continue=auto_continue, screen=screen)
        self._implicit.update_state(screen, transcript, is_working, now, zone)
        is_unrecorded = self._is_unrecorded(screen.turn, transcript)
        stop = None
        if not is_working:
            stop = self._find_stop(screen.turn, transcript, is_unrecorded, auto_continue, now, zone, matches_custom)
            stop = conversation.pause or stop
        snapshot = TurnSnapshot(
            _get_turn_state(screen.turn, transcript, is_working, stop),
            stop,
            is_answered=screen.turn.is_answered if is_unrecorded else _is_answered(transcript, is_working),
            has_final_answer=transcript.last_record is RecordKind.ANSWER and not is_unrecorded,
            auto_continue=auto_continue,
            continued_at=transcript.prompted_at if transcript.origin is TurnOrigin.AUTO_CONTINUE else 0,
            is_stop_inherited=self._is_inherited(stop, screen, conversation, now),
            is_prompt_aborted=transcript.last_record is RecordKind.PROMPT
            and conversation.status == "idle"
            and not conversation.pause,
            prompted_at=transcript.prompted_at,
            prompts=transcript.prompts,
            interrupted_at=_get_interrupt_time(screen.turn, conversation, is_unrecorded, now),
            blocked_at=transcript.blocked_at
            or conversation.dropped_at * (conversation.dropped_at > transcript.active_at),
            status_at=conversation.status_at,
            has_transcript=transcript.last_record is not RecordKind.NONE,
            screen=screen,
            command_result=conversation.command_result,
        )
        return snapshot if is_working else _apply_rewind(snapshot, conversation)

    def _is_unrecorded(self, turn: LastTurn, transcript: Transcript) -> bool:
        """Return whether `turn` started after the last activity in `transcript`, as happens on a full disk."""
        active_at, prompt = self._last_activity
        if active_at != transcript.active_at or prompt is None:
            self._last_activity = _, prompt = transcript.active_at, turn.prompt if turn.is_visible else None
        return transcript.last_record is RecordKind.NONE or bool(turn.prompt and turn.prompt != prompt)

    def _is_inherited(self, stop: Stop | None, screen: Screen, conversation: Conversation, now: float) -> bool:
        if stop and stop.is_recorded:
            return stop.at < conversation.opened_at and (stop.resets_at or 0) < now
        turn = screen.turn
        if self._is_reopened and turn.is_visible and not turn.is_cleared:
            # The screen does not show the date of a banner.
            self._first_turn = self._first_turn or turn.prompt + turn.text[:40]
            self._is_reopened = self._first_turn == turn.prompt + turn.text[:40] and not screen.is_working
        return self._is_reopened

    def _find_stop(
        self,
        turn: LastTurn,
        transcript: Transcript,
        is_unrecorded: bool,
        auto_continue: AutoContinueState,
        now: float,
        zone: tzinfo | None,
        matches_custom: Callable[[str], bool],
    ) -> Stop | None:
        recorded_stop = _get_recorded_stop(turn, transcript)
        has_recorded_limit = recorded_stop and recorded_stop.kind is StopKind.LIMIT
        if turn.last_text and not has_recorded_limit and matches_custom(turn.last_text):
            return build_custom_limit(turn.last_text, now, zone)
        if recorded_stop:
            return recorded_stop
        if self._implicit.stop and not turn.is_under_prompt:
            return self._implicit.stop
        is_current = transcript.last_record not in _POST_STOP_RECORDS or (is_unrecorded and turn.is_under_prompt)
        if turn.banner and is_current:
            return parse_banner(turn.banner, now, zone, is_reset_past=auto_continue is AutoContinueState.ASKS)
        return None if turn.is_cleared else transcript.unfinished_stop


class _OutdatedProcessTracker:
    """Detects responses that went to another process: this one neither rendered them nor updated its status."""

    def __init__(self) -> None:
        self._prompt: str | None = None  # The prompt on screen when another process took over.
        self._turn: LastTurn | None = None
        self._rendered_at = 0.0

    def update_state(self, turn: LastTurn, conversation: Conversation, is_working: bool, now: float) -> bool:
        """Apply an observation, and return whether this process is outdated."""
        transcript, previous = conversation.transcript, self._turn
        # A very short turn leaves the status unchanged, and its response is rendered before it is recorded.
        if turn.is_answered and previous and (turn.text != previous.text or turn.prompt not in ("", previous.prompt)):
            self._rendered_at = max(now, transcript.answered_at)
        self._turn = turn if turn.is_visible else self._turn
        is_idle = conversation.status in ("idle", "waiting") and conversation.status_at > 0
        if is_working or (self._prompt and turn.prompt not in ("", self._prompt)):
            self._prompt = None
        elif is_idle and is_outdated(max(conversation.used_at, self._rendered_at), transcript):
            self._prompt = self._prompt or turn.prompt
        return self._prompt is not None


class _ImplicitStopTracker:
    """Keeps a stop that leaves no banner on screen, until the next prompt."""

    def __init__(self, stop: Stop | None, since: float) -> None:
        self.stop, self._since = stop, since
        self._idle_prompt: str | None = None

    def update_state(
        self, screen: Screen, transcript: Transcript, is_working: bool, now: float, zone: tzinfo | None
    ) -> None:
        turn = screen.turn
        if self.stop is None:
            self._apply_wrap_up(screen.wrap_up_notice, now, zone)
        elif self._has_new_turn(turn, is_working) or transcript.prompted_at > self._since:
            self.stop = self._idle_prompt = None
        elif not is_working and turn.is_visible and not turn.is_cleared:
            self._idle_prompt = turn.prompt

    def _apply_wrap_up(self, notice: str | None, now: float, zone: tzinfo | None) -> None:
        stop = parse_banner(notice, now, zone) if notice else None
        if stop and (stop.resets_at is None or stop.resets_at > now):
            self.stop, self._since = stop, now

    def _has_new_turn(self, turn: LastTurn, is_working: bool) -> bool:
        if self._idle_prompt is None:
            return False
        return (is_working and turn.is_answered) or turn.is_cleared or turn.prompt not in ("", self._idle_prompt)


def is_outdated(used_at: float, transcript: Transcript) -> bool:
    """Return whether `transcript` has a response that an idle process, last active at `used_at`, has missed."""
    return transcript.answered_at > used_at + _STATUS_LAG_SECONDS


def _apply_rewind(snapshot: TurnSnapshot, conversation: Conversation) -> TurnSnapshot:
    """Treat a last turn that was rewound as interrupted, whatever the transcript says of it."""
    if conversation.rewound_at <= conversation.transcript.active_at or not snapshot.has_transcript:
        return snapshot
    snapshot = replace(snapshot, turn=TurnState.ENDED, stop=None, is_answered=False, is_prompt_aborted=False)
    return replace(snapshot, is_rewound=True, interrupted_at=conversation.rewound_at)


def _reconcile_screen(screen: Screen, conversation: Conversation) -> Screen:
    """Return `screen` corrected by `conversation`, which can show that the input box belongs to another view."""
    transcript = conversation.transcript
    has_stop_mismatch = transcript.stop and not _get_recorded_stop(screen.turn, transcript)
    is_hidden = conversation.is_in_background and (conversation.is_detached or has_stop_mismatch)
    if is_hidden and screen.focus is not Focus.AGENTS:
        return Screen(Focus.OTHER_INPUT)
    if screen.focus is Focus.INPUT and conversation.status == "waiting":
        return replace(screen, focus=Focus.OTHER_INPUT)
    is_in_turn = transcript.last_record in _IN_TURN_RECORDS and not screen.turn.banner
    if screen.focus is Focus.UNKNOWN and conversation.status == "waiting" and is_in_turn:
        return replace(screen, focus=Focus.PERMISSION)  # A question with unrecognized text.
    return replace(screen, has_background_task=True) if conversation.status == "shell" else screen


def _get_recorded_stop(turn: LastTurn, transcript: Transcript) -> Stop | None:
    """Return the stop in `transcript`, unless `turn` shows that the conversation was rewound or has continued."""
    stop = transcript.stop
    if stop is None or turn.contains_text(stop.banner):
        return stop
    # A stop that needs the user must be reported even if the screen does not match it.
    needs_user = stop.kind is StopKind.NEEDS_USER and not turn.is_cleared
    return stop if needs_user or not (turn.is_cleared or turn.is_answered or turn.banner) else None


def _is_working(screen: Screen, conversation: Conversation, has_implicit_stop: bool) -> bool:
    transcript = conversation.transcript
    if screen.is_working or (conversation.has_permission_prompt and transcript.last_record is RecordKind.PROGRESS):
        return True  # The files are read after the screen, so they can be a whole response ahead of it.
    if conversation.status == "busy":
        return not _is_busy_with_agents(screen, conversation)
    if screen.turn.banner or transcript.last_record is RecordKind.STOP:
        return False
    is_waiting_in_turn = conversation.status == "waiting" and transcript.last_record in _IN_TURN_RECORDS
    return screen.focus is Focus.PERMISSION or (is_waiting_in_turn and not has_implicit_stop)


def _is_busy_with_agents(screen: Screen, conversation: Conversation) -> bool:
    """Return whether the status is "busy" only because agents or teammates still run after the main turn ended."""
    transcript = conversation.transcript
    if conversation.pause and transcript.active_at < conversation.paused_at:
        return conversation.status_at <= conversation.paused_at + _STATUS_LAG_SECONDS
    if transcript.stop:
        is_visible = screen.focus is Focus.LIMIT_MENU or screen.turn.contains_text(transcript.stop.banner)
        return is_visible or conversation.status_at <= transcript.stop.at + _STATUS_LAG_SECONDS
    has_ended = transcript.last_record is RecordKind.ANSWER and conversation.status_at <= transcript.answered_at
    return has_ended and transcript.unfinished_stop is not None and screen.focus is Focus.INPUT


def _is_answered(transcript: Transcript, is_working: bool) -> bool:
    if is_working and transcript.last_record is RecordKind.STOP:
        return False  # A local command is running, or the new prompt is not recorded yet.
    is_side_turn = transcript.origin is TurnOrigin.SIDE_TURN and transcript.unfinished_stop is not None
    return transcript.answered_at > transcript.prompted_at and not is_side_turn


def _get_interrupt_time(turn: LastTurn, conversation: Conversation, is_unrecorded: bool, now: float) -> float:
    """Return when Esc, a denied permission or a process exit interrupted an idle conversation's last turn, or 0."""
    transcript = conversation.transcript
    is_shown = bool(patterns.INTERRUPTED.match(turn.last_text))
    if transcript.last_record is RecordKind.PROMPT:  # The screen shows the previous turn again.
        return max(conversation.used_at, transcript.prompted_at)
    if transcript.interrupted_at:
        return transcript.interrupted_at
    if is_shown and (is_unrecorded or transcript.last_record is RecordKind.PROGRESS):
        return conversation.status_at or now
    is_incomplete = transcript.last_record is RecordKind.PROGRESS and transcript.answered_at < conversation.opened_at
    return conversation.opened_at if is_incomplete else 0


def _get_turn_state(turn: LastTurn, transcript: Transcript, is_working: bool, stop: Stop | None) -> TurnState:
    if is_working:
        return TurnState.WORKING
    if stop:
        return TurnState.STOPPED
    has_ended = turn.is_visible or transcript.last_record in (RecordKind.ANSWER, RecordKind.INTERRUPT)
    return TurnState.ENDED if has_ended else TurnState.OUT_OF_SIGHT


def _get_auto_continue_state(screen: Screen, conversation: Conversation) -> AutoContinueState:
    """Return the auto-continue state. A countdown ends with its process, but its notice stays in the transcript."""
    transcript = conversation.transcript
    notice = screen.turn.auto_continue or transcript.auto_continue or AutoContinueState.NONE
    if screen.countdown in (AutoContinueState.COUNTING, AutoContinueState.ASKS):
        return screen.countdown
    is_stale = transcript.auto_continue is not None and transcript.auto_continue_at < conversation.opened_at
    if notice is AutoContinueState.COUNTING and (is_stale or screen.countdown is AutoContinueState.NONE):
        return AutoContinueState.NONE
    return notice


class TranscriptTurnTracker:
    """Produces snapshots from Claude Code's files alone, for backends that have no screen."""

    def __init__(self) -> None:
        self._tracker, self._conversation_id = TurnTracker(), ""
        self._stop: Stop | None = None

    def take_snapshot(self, conversation: Conversation, now: float, zone: tzinfo | None) -> TurnSnapshot:
        """Return the snapshot of `conversation` at `now`."""
        if conversation.id != self._conversation_id:
            self._tracker, self._conversation_id, self._stop = TurnTracker(), conversation.id or "", None
        screen = Screen(_infer_focus(conversation))
        snapshot = self._tracker.take_snapshot(screen, conversation, now, zone, lambda _: False)
        if snapshot.is_prompt_aborted and self._stop:  # A prompt that started no turn leaves the stop in effect.
            return replace(snapshot, turn=TurnState.STOPPED, stop=self._stop)
        self._stop = snapshot.stop or (None if snapshot.is_answered or snapshot.is_rewound else self._stop)
        # With a status but no turn, as after /clear, nothing is running or stopped. A new panel has no status yet.
        is_new = conversation.pid is not None and not snapshot.has_transcript
        has_ended = snapshot.turn is TurnState.OUT_OF_SIGHT and (conversation.status is not None or is_new)
        return replace(snapshot, turn=TurnState.ENDED) if has_ended else snapshot


def _infer_focus(conversation: Conversation) -> Focus:
    stop = conversation.transcript.stop
    if conversation.status != "waiting":  # While an agent runs in the background, the status hides the menu.
        is_menu_open = stop and conversation.status == "busy" and conversation.menu_opened_at > conversation.opened_at
        return Focus.LIMIT_MENU if is_menu_open else Focus.INPUT
    if stop is None:
        return Focus.PERMISSION if conversation.has_permission_prompt else Focus.UNKNOWN
    is_opened_by_stop = stop.kind is StopKind.LIMIT and abs(conversation.status_at - stop.at) < _MENU_DELAY_SECONDS
    return Focus.LIMIT_MENU if is_opened_by_stop else Focus.UNKNOWN
