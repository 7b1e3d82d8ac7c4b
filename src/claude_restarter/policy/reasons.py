"""The enums in which the policy reports states, reasons, results and events."""

from enum import StrEnum, auto


class SessionState(StrEnum):
    """The state of a session, as shown to users."""

    WATCHING = "watching"
    WORKING = "working"
    WAITING = "waiting"
    HELD = "held"
    RESUMING = "resuming"
    NEEDS_USER = "needs-user"
    CANCELLED = "cancelled"
    GIVEN_UP = "given-up"
    DISABLED = "disabled"
    # The policy never returns these: they are derived from a record that has no monitor.
    UNWATCHED = "unwatched"
    INTERRUPTED = "interrupted"
    ENDED = "ended"


PENDING_STATES = (SessionState.WAITING, SessionState.HELD, SessionState.RESUMING)


class Reason(StrEnum):
    """Why a session is in its state. These values are stored, so they must not change."""

    # Waiting, or resuming
    ESTIMATED_TIME = "guessed_time"
    AUTO_CONTINUE_FIRST = "own_wait_first"
    STILL_ACTIVE = "still_in_force"
    AWAITING_ANSWER = "no_answer_yet"
    NEXT_MESSAGE = "next_message"
    RESERVE = "reserve"
    ORDER = "order"
    SENDING_NEXT = "sending_next"
    START_TIME = "start_time"
    DEPENDENCY = "dependency"
    KNOWN_LIMIT = "known_limit"
    COMMAND_STOPPED = "command_stopped"
    CHECK_RUNNING = "check_running"
    LAUNCHING = "launching"
    # The queue or the task is paused
    CHECK_FAILED = "check_failed"
    CHECK_TIMEOUT = "check_timeout"
    QUEUE_CANCELLED = "queue_cancelled"
    COMMAND_REFUSED = "command_refused"
    COMMAND_FAILED = "command_failed"
    COMMAND_NEEDS_MOD = "command_needs_mod"
    DEPENDENCY_FAILED = "dependency_failed"
    LAUNCH_FAILED = "launch_failed"
    STARTUP_DIALOG = "startup_dialog"
    PAUSED_BY_USER = "paused_by_user"
    QUEUE_IN_EDITOR = "queue_in_editor"
    # Cancelled
    CANCELLED = "cancelled"
    CANCELLED_WITH_COUNTDOWN = "cancelled_but_counting"
    AUTO_CONTINUE_CANCELLED = "own_wait_cancelled"
    RESUME_INTERRUPTED = "resume_interrupted"
    INHERITED_STOP = "before_opening"
    NOT_RETRYABLE = "waiting_cannot_help"
    MESSAGE_IGNORED = "wake_ignored"
    BLOCKED_BY_HOOK = "blocked_by_hook"
    COUNTDOWN_RUNNING = "countdown_unstopped"
    MAX_RETRIES = "too_many_limits"
    RETRY_TIMEOUT = "tried_too_long"
    # Standby
    SUPERSEDED = "taken_over"
    OPEN_ELSEWHERE = "open_elsewhere"
    # Held
    NOT_FOREGROUND = "not_in_front"
    NO_TMUX = "no_tmux"
    CONVERSATION_LOCKED = "another_session"
    SHELL_MODE = "shell_mode"
    OTHER_INPUT = "other_input"
    PERMISSION = "permission"
    UNKNOWN_SCREEN = "unknown_screen"
    TURN_NOT_VISIBLE = "turn_unseen"
    DRAFT_IN_USE = "draft_in_use"
    BOX_IN_USE = "box_in_use"
    STASH_IN_USE = "stash_in_use"
    STASH_HIDDEN = "stash_hidden"
    KEY_UNBOUND = "no_key"
    KEY_UNCONFIRMED = "key_unseen"
    INPUT_NOT_DELIVERED = "key_not_delivered"
    NOT_SENT = "not_sent"
    NOT_VERIFIED = "not_verified"
    INPUT_MISMATCH = "not_as_entered"
    PANE_TOO_SMALL = "pane_too_small"
    MENU_UNREACHABLE = "menu_out_of_reach"
    COUNTDOWN_UNREACHABLE = "countdown_unreachable"
    MOD_NOT_LOADED = "no_hook"
    CLAUDE_TOO_OLD = "claude_too_old"
    RESPAWN_FAILED = "respawn_failed"
    BACKGROUND_UNREACHABLE = "moved_out_of_reach"  # Only in records of release 2.1 and earlier.
    QUEUE_PAUSED = "queue_paused"
    OUTDATED_INSTANCE = "left_behind"
    STORE_UNWRITABLE = "store_unwritable"
    # Other states
    DISABLED = "disabled"
    UNINSTALLED = "uninstalled"
    MONITOR_DEAD = "monitor_gone"
    ENDED_WAITING = "ended_waiting"
    ENDED_WORKING = "ended_working"
    ENDED_QUEUED = "ended_queued"
    ENDED_SCHEDULED = "ended_scheduled"
    TERMINAL_CLOSED = "terminal_closed"
    NOT_OPEN = "not_open"
    OTHER_HOST = "other_host"
    UNRECORDED = "unrecorded"
    # Only in the archive
    EXITED_FINISHED = "exited_finished"
    EXITED_UNFINISHED = "exited_unfinished"
    TASK_REMOVED = "task_removed"
    # How a run ended
    NOT_STARTED = "not_started"  # Only for records of release 2.1 and earlier, which did not store the task.
    RUN_FINISHED = "run_finished"
    RUN_UNFINISHED = "run_unfinished"
    RUN_FAILED = "run_failed"
    RUN_BLOCKED = "run_blocked"
    RUN_UNANSWERED = "run_unanswered"
    RUN_NOT_RESUMED = "run_not_resumed"
    # A Claude Code process that has no session
    MOD_READY = "until_it_stops"
    OPTED_OUT = "left_alone"
    UNWRAPPED_PRINT = "bare_print"
    NOT_ADOPTED = "not_adopted"
    NO_PLUGIN = "no_plugin"
    PLUGIN_DISABLED = "plugin_disabled"


CANCELLABLE_QUEUE_REASONS = (Reason.CHECK_RUNNING, Reason.CHECK_FAILED, Reason.CHECK_TIMEOUT, Reason.COMMAND_STOPPED)


class RequestResult(StrEnum):
    """A monitor's reply to `now` or `cancel`."""

    ACCEPTED = "accepted"
    STOPPING_COUNTDOWN = "stopping_countdown"  # Cancelled, and the auto-continue countdown is being stopped.
    COUNTDOWN_RUNS = "countdown_runs"  # Cancelled, but no key can stop the auto-continue countdown.
    ALREADY_SENT = "already_sent"
    POSSIBLY_SENT = "possibly_sent"  # Enter was pressed, and its effect has not been observed.
    REJECTED = "rejected"  # No resume is pending, or another instance owns it.


class Event(StrEnum):
    """The type of a notification."""

    WAITING = "waiting"
    RESUMED = "resumed"
    NEEDS_USER = "needs-user"
    GAVE_UP = "gave-up"
    FINISHED = "finished"
    ENDED = "ended"
    USAGE_WARNING = "usage-warning"


class LogEvent(StrEnum):
    """An event that is logged in addition to the changes of `SessionState`."""

    STOPPED = auto()
    NOW_REQUESTED = auto()
    SENT = auto()
    AUTO_CONTINUED = auto()
    REFUSED = auto()
    RESUMED = auto()
    FOLLOW_UP_SENT = auto()
    CHECK_PASSED = auto()
    TASK_STARTED = auto()
    EXITED_AT_LAUNCH = auto()
    TERMINAL_CLOSED = auto()
    FINISHED = auto()
    CONTINUED_BY_USER = auto()
    REWOUND = auto()
    CONTINUED_ELSEWHERE = auto()
    INPUT_NOT_DELIVERED = auto()
    STOPPING_COUNTDOWN = auto()
    DRAFT_RESTORED = auto()
    DRAFT_NOT_RESTORED = auto()
    SUSPENDED = auto()
    MONITOR_CRASHED = auto()
    ENDED_IDLE = auto()
    ENDED_UNUSED = auto()
    ENDED_SUPERSEDED = auto()
