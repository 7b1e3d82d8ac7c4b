"""Patterns for the text that Claude Code prints. Update this module when its wording changes."""

import re
from enum import Enum, auto

from claude_restarter.claude.runtime import PLUGIN_NAME
from claude_restarter.claude.stops import StopCause


class AutoContinueState(Enum):
    """The state of Claude Code's built-in auto-continue."""

    NONE = auto()
    COUNTING = auto()
    ASKS = auto()  # The limit reset during suspend, and Claude Code is waiting for Enter.
    CANCELLED = auto()


def _compile(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` to ignore case and to accept both kinds of apostrophe."""
    return re.compile(pattern.replace("'", "['’]"), re.IGNORECASE)


_ERROR = r"(?:(?:api )?error:? )?"
_SUBJECT = r"(?:you(?:'ve| have|'re| are)|your [\w\x27’ ]{1,30} (?:has|have|is|are))"
_LIMIT_NOUN = r"(?:limit|budget|quota|cap|allowance|allocation)\b"
_LIMIT_QUALIFIER = (
    r"(?:claude|ai|code|your|usage|session|weekly|daily|monthly|spend(?:ing)?|rate|\d+-(?:hour|day)|opus|sonnet|haiku"
    r"|fable|pro|max|team|enterprise|plan|org(?:anization)?|[\d.]+x?)"
)
_SIGN_IN = r"(?:(?:sign|log)(?:ged)?[ -]?in|authenticat\w+|credentials?|oauth|api[ _]?key\w*)"

# Matched at the start of a banner. The first match wins, and a cause of None means that the text is not a stop.
BANNER_CAUSES: list[tuple[StopCause | None, re.Pattern[str]]] = [
    (cause, _compile(pattern))
    for cause, pattern in [
        # Claude Code recovers by itself.
        (None, r".{0,60}limit reached.{0,40}(?:now using|switch(?:ed|ing) to|falling back|then usage credits)"),
        (None, r".*(?:· retrying in \d|· model not changed)|remote control"),
        # A concurrent token refresh, or an invalid login.
        (StopCause.LOGIN_BUSY, r"(?:could not|failed to) refresh .{0,40}another .{0,20}process"),
        (StopCause.LOGIN_BUSY, r"authentication error.{0,30}temporary"),
        (
            StopCause.LOGGED_OUT,
            r"(?:[^·]{0,80} · )?please run /login|not logged in|invalid (?:api key|auth token)|api error: 401",
        ),
        (StopCause.LOGGED_OUT, rf"[\w ]{{0,30}}{_SIGN_IN}[\w ]{{0,20}} (?:expired|revoked|required|error|is failing)"),
        (StopCause.LOGGED_OUT, rf"{_ERROR}(?:could not|failed to) (?:(?:refresh|load) [\w ]{{0,12}})?{_SIGN_IN}"),
        # The account is disabled or needs a payment, or a size limit was exceeded.
        (StopCause.BLOCKED, rf"your [\w\x27’ ]{{1,30}}{_LIMIT_NOUN} is (?:set to )?(?:\$0|zero)(?![.,]?\d*[1-9])"),
        (
            StopCause.BLOCKED,
            r"(?:your|this service)\b[\w\x27’ ]{1,40}(?:disabled|suspended|on hold|does(?:n't| not) include)",
        ),
        (
            StopCause.NO_CREDIT,
            rf"{_ERROR}.{{0,90}}credit balance (?:is )?too low|api error: 402|.{{0,160}}payment is past due",
        ),
        (StopCause.NO_CREDIT, rf"{_ERROR}usage credits (?:are )?required|.{{0,60}}(?:requires|uses) usage credits"),
        (
            StopCause.CONTEXT_FULL,
            r"context limit reached|prompt is too long|autocompact is thrashing|request too large",
        ),
        (StopCause.CONTEXT_FULL, r"api error.{0,30}reached its context window limit"),
        (StopCause.OUTPUT_TOO_LONG, r"api error.{0,30}response exceeded the [\d,]+ output token maximum"),
        # A quota is exhausted.
        (
            StopCause.USAGE_LIMIT,
            rf"api error.{{0,160}}(?:(?:spend|usage) limit reached|api usage limits|exceeded {_LIMIT_NOUN})",
        ),
        (StopCause.THROTTLED, rf"{_ERROR}server is temporarily limiting|api error.{{0,90}}not your usage limit"),
        (
            StopCause.USAGE_LIMIT,
            rf"{_ERROR}{_SUBJECT} (?:hit|reached|exceeded|used up) (?:your|the|its) [^·]{{0,50}}{_LIMIT_NOUN}",
        ),
        (StopCause.USAGE_LIMIT, rf"{_ERROR}{_SUBJECT} (?:run )?out of (?:extra )?(?:usage|credits)"),
        (StopCause.USAGE_LIMIT, rf"(?:{_LIMIT_QUALIFIER} ){{0,6}}(?:limit|cap) (?:reached|exceeded)"),
        (StopCause.USAGE_LIMIT, rf"this request (?:would )?exceeds? your [^·.]{{0,30}}{_LIMIT_NOUN}"),
        (StopCause.DAILY_LIMIT, r"usage is paused for your"),
        # Server and network errors.
        (StopCause.THROTTLED, r"api error.{0,30}(?:\b429\b|rate limit)"),
        (StopCause.OVERLOADED, r"(?:api error.{0,30}|repeated )(?:\b529\b|overloaded)"),
        (StopCause.OVERLOADED, r"[\w. ]{0,20} is experiencing high (?:load|demand)"),
        (StopCause.SERVER_ERROR, r"api error.{0,12}\b(?:5\d\d|408)\b|api error.{0,30}server error"),
        (StopCause.REQUEST_REFUSED, r"api error.{0,12}\b4\d\d\b|api error.{0,80}(?:\bssl\b|certificate)"),
        (StopCause.CONNECTION_LOST, r"api error.{0,40}(?:connection .{0,16}(?:lost|dropped|closed)|terminated|sleep)"),
        (
            StopCause.BROKEN_STREAM,
            r"api error.{0,80}(?:stream|stall|content block|malformed|mid-response|arriv(?:ed|ing))",
        ),
        (StopCause.BROKEN_STREAM, r"api error.*response above may be incomplete"),
        (StopCause.NO_CONNECTION, r"request timed out|unable to connect to api"),
        (
            StopCause.NO_CONNECTION,
            r"api error.{0,80}(?:connect|timed? ?out|socket|network|fetch failed|can't reach|no response)",
        ),
        # Other errors that Claude Code does not retry.
        (
            StopCause.REQUEST_REFUSED,
            r"there's an issue with the selected model|the model's tool call could not"
            r"|gateway refused|.{0,30} is not available with",
        ),
        (StopCause.UNKNOWN_ERROR, r"api error"),
    ]
]
# Group 1 is the nested banner.
WRAPPED_BANNER = _compile(r"(?:.{0,40}compaction failed|error during compaction): (?:error: )?(.+)")
AGENT_BANNER = _compile(
    r"(?:(?:error: |agent \".{0,200}\" failed: )?agent terminated early due to an api error|teammate @\S+ failed)"
    r": (.+?)(?= \(error type|$)"
)

LIMIT_NAME = _compile(r"\b(?:5-hour|session|weekly|daily|monthly spend|spend|opus|sonnet|haiku|fable)(?=[ \d.]* limit)")
OTHER_MODEL_LIMIT = re.compile(r"your [A-Z][a-z]+[ \d.]* limit")
SESSION_LIMIT = _compile(r"(?:\b5-hour|session) limit")
RESET_PREFIX = _compile(
    r"\b(?:resets?|try again|retry|regain access|continue automatically|available again"
    r"|(?:blocked|limited|paused|exhausted|exceeded|unavailable|wait) until"
    r"|(?:quota|limit|allowance|budget|usage|credits|it) (?:will )?(?:renews?|refresh(?:es)?))\b"
)
# Matches up to the timestamp of a reset: a JSON value, or Chinese text, in which the verb can follow it.
_TIMESTAMP = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d"
RESET_TIMESTAMP = _compile(
    rf"(?:reset[\w ]{{0,10}}?\W{{1,6}}|(?:重置|恢复|刷新)\D{{0,6}})(?={_TIMESTAMP})"
    rf"|(?={_TIMESTAMP}.{{0,16}}(?:重置|恢复|刷新))"
)
RETRY_TIME = _compile(r"\b(?:retry|try again)(?:[ -]after| in|:)+ ?(?:about |~)?\d")
WRAPPING_UP = _compile(r"usage limit reached · wrapping up(?: · limit resets [^·]{0,60})?")
# A resume by release 2.1 or earlier, which transcripts still contain.
HOOK_WAKE = re.compile(
    r'<task-notification>\s*<summary>(?:Resumed by claude-restarter|.*?command "StopFailure)', re.DOTALL
)
PROMPT_BLOCKED = _compile(r"\A(?:UserPrompt\w+ operation blocked|operation stopped) by hook")
PROMPT_STOPPED = _compile(r"operation stopped by hook")
USER_BUDGET_NOTE = _compile(r"budget they set")

# Matched at the start of a notice in the conversation.
AUTO_CONTINUE_NOTICES: list[tuple[AutoContinueState, re.Pattern[str]]] = [
    (
        AutoContinueState.COUNTING,
        _compile(r"usage limit reached(?: again)? · (?:set to continue|continuing) automatically"),
    ),
    (AutoContinueState.ASKS, _compile(r"(?:your )?usage limit has reset.{0,12}enter to continue")),
    (
        AutoContinueState.NONE,
        _compile(r"automatic continue cancelled · (?:claude code (?:exited|relaunched)|this \w+ moved)"),
    ),
    (AutoContinueState.CANCELLED, _compile(r"automatic continue (?:cancelled|at the .{0,30}was cancelled)")),
    (AutoContinueState.NONE, _compile(r"automatic continue (?:stopped|was turned off)")),
]
FOOTER_NOTICES: list[tuple[AutoContinueState, re.Pattern[str]]] = [
    (AutoContinueState.COUNTING, _compile(r"continuing (?:automatically|shortly)")),
    (AutoContinueState.ASKS, _compile(r"usage limit has reset.{0,12}enter to continue")),
]

# What our mod draws: a line in the footer, and the output of /then in the conversation.
MOD_STATUS = re.compile(rf" *⚠ {PLUGIN_NAME}: ")
MOD_OUTPUT = re.compile(rf"(?:[∷●⏺] )?{PLUGIN_NAME}: ")

# The conversation
HEADER = _compile(r"^[^●⏺❯>!∷⎿a-z]*Claude Code v\d")
TOOL_CALL = re.compile(r"[\w:. -]{1,80}\(|.{1,80}\(MCP\)")
SURVEY = _compile(r"how (?:is claude doing|well is claude)")
STATIC_SPINNER = _compile(r"[●⏺] \S+…(?: \(.*)?$")  # With reduced motion, it has an answer's bullet.
SPINNER = _compile(r"^[^·(]*…|retrying in|esc to interrupt")
SCROLLED_UP = _compile(r"(?:jump to bottom|\d+ new messages?).{0,24}↓|\s{3}jump to bottom")  # An overlay.
CLEAR_COMMAND = _compile(r"/(?:clear|reset|new)\b")

# The input box, its hints and the footer
WORKING = _compile(r"esc to interrupt")
STASHED = _compile(r"draft stashed|› stashed")
BACKGROUND_TASK = _compile(r"\b\d+ (?:shell|background|monitor|(?:local )?agent|bash)|↓ to manage")
BOX_ROWS_ABOVE = _compile(r"↑ (\d+) more")
BOX_ROWS_BELOW = _compile(r"↓ (\d+) more")
INTERRUPTED = _compile(r"interrupted\b.*what should claude do")
COLLAPSED_PASTE = _compile(r"\[pasted text #\d+[^\]]*\]")
# Matched against the text before the cursor. The completion list hides the hints and can cover the last turn.
COMPLETION_TRIGGER = _compile(r"\A/|(?:\A|\s)(?:[@:#/]|[.~]+/)\S*\Z")
VIM_INSERT = re.compile("-- INSERT --")
# Without colors, only its text distinguishes a placeholder from a draft.
PLACEHOLDER = _compile(r"send a message to try again|once fixed, send a message|try \".*\"")
# These views draw the same input box, but their input does not go to the conversation.
OTHER_PLACEHOLDER = _compile(r"message @|describe a task")
OTHER_FOOTER = _compile(r"enter to (?!continue|add)|↓ to select|to reply|search prompts|◯ main\b|matching prompt")
AGENTS_RETURN_HINT = _compile(r"moved to the background.{0,40}esc (?:to return|returns to it)")

# Dialogs
LIMIT_MENU = _compile(  # Excludes a model's question with the same title. A short pane shows only row 1.
    r"what do you want to do\?(?!.*(?:chat about this|type something)).*"
    r"(?:\d\. stop\b|wait for limit to reset|upgrade your plan|usage credit|adjust monthly spend limit)"
)
SUMMARY_CHOICE = _compile(r"(?:this session is .{0,250})?1\. resume from summary")
USAGE_PANEL = _compile(  # Excludes the Config tab. A short pane truncates the last line.
    r"settings:? status config usage\b(?!.*(?:to change|search settings))"
    r"(?:.{0,30} version:|.*\d% used|.* cost: |.*esc to (?:close|cancel)$)"
)
PERMISSION = _compile(r"do you want to (?!do\?)|would you like to proceed|\b1\. yes\b|chat about this")

# The screen reader layout
SCREEN_READER_INPUT = re.compile(r"\$(?:  |$)")
SCREEN_READER_MODE = _compile(r"[\w\x27’ ]{1,24} on(?:$| +[(·])|[?!] for (?:shortcuts|shell mode)")
SCREEN_READER_ROLE = re.compile(r"(you|claude|tool|tool error|error): |(!)  ")
SCREEN_READER_DIALOG = _compile(r"select with numbers|.* to cancel$")
SCREEN_READER_DONE = _compile(r"\w+ for \d[\dhms ]*(?: · done|$)")
SCREEN_READER_SPINNER = _compile(r"\S+…(?: \(.*)?$|.* · retrying in \d")
