"""A model of Claude Code in a pane, driven by the policy. It has no I/O, and the test advances its clock.

At each key it asserts that the key is safe. The user's text is `DRAFT`, whose letters occur in no message.
"""

import json
from copy import replace

import msgspec

from claude_restarter.claude.keyboard import Key, parse_key_bindings
from claude_restarter.claude.messages import hash_text
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, InputBox, Screen, StashState
from claude_restarter.claude.stops import Stop, StopCause, StopKind
from claude_restarter.claude.tracking import TurnSnapshot, TurnState
from claude_restarter.claude.turn import LastTurn
from claude_restarter.config import Config
from claude_restarter.policy.decision import decide_action, get_request_result
from claude_restarter.policy.input_box import build_checkpoint, restore_checkpoint
from claude_restarter.policy.observation import (
    HEADLESS_KINDS,
    BackendKind,
    Instance,
    Observation,
    Quota,
    ServiceState,
    SharedState,
    TerminalState,
)
from claude_restarter.policy.reasons import Reason
from claude_restarter.policy.state import (
    Checking,
    ClaimResumeSlot,
    PasteText,
    PendingResume,
    PolicyState,
    PressKey,
    QueuedMessage,
    Ready,
    Scheduled,
    SendMessage,
    Sent,
    StopMonitoring,
    Suspend,
    Terminate,
    Typing,
)

DEFAULT_CAUSES = {
    StopKind.LIMIT: StopCause.USAGE_LIMIT,
    StopKind.ERROR: StopCause.OVERLOADED,
    StopKind.NEEDS_USER: StopCause.LOGGED_OUT,
}
DEFAULT_KEY_BINDINGS = parse_key_bindings({})
DRAFT = "DRFW"
FOLLOW_UP_PREFIX = "then "
ROW_WIDTH = 56  # Of the input box in `ScrollingModel`.
LONG_MESSAGE = " ".join(f"word{index:03}" for index in range(60))


def round_trip(value, value_type=None):
    """Return `value` after encoding it as JSON and decoding it as `value_type`, by default its own type."""
    return msgspec.convert(json.loads(json.dumps(msgspec.to_builtins(value))), value_type or type(value))


class Model:
    """Claude Code, its monitor and the clock. Stops are in a transcript if `is_recorded`, else only on the screen."""

    def __init__(self, is_recorded=True, backend_kind=BackendKind.PRIVATE_PANE, **config):
        self.config, self.is_recorded, self.backend_kind = Config(**config), is_recorded, backend_kind
        self.state, self.now, self.jump_seconds = PolicyState(), 1_000_000.0, 0
        self.screen = Screen(Focus.INPUT, stash=StashState.FREE, turn=LastTurn(is_visible=True))
        self.text, self.after_cursor_count, self.stash = "", 0, None
        self.turn, self.stop, self.auto_continue = TurnState.ENDED, None, AutoContinueState.NONE
        self.snapshot_fields = {}  # Overrides for `TurnSnapshot`.
        self.observation_fields = {}  # Overrides for `Observation`.
        self.is_foreground, self.terminal = True, TerminalState.ATTACHED
        self.service_state, self.peers, self.countdown_stopped_at = ServiceState.ENABLED, (), None
        self.queued_messages, self.can_claim, self.quota = (), True, Quota()
        self.queue_hold, self.check_exit_code, self.check_count = None, None, 0
        self.passed_message_id = None  # Of the message whose check has passed, if no turn has run since.
        self.buffered_actions = None  # While Claude Code hangs, the actions that it has not processed.
        self.refuses_until = 0
        self.undelivered_key_count = 0  # How many of the next keys tmux drops, or messages the mod declines.
        self.is_input_undelivered = False
        self.blocks_prompts = False  # A UserPromptSubmit hook blocks every prompt.
        self.request_results = []
        self.action_log = []  # The time and the action, for each one that was delivered.
        self.prompts = []  # The time and the hash of each submitted prompt.
        self.accepted, self.events, self.log_events = [], [], []
        self.final_action = None

    @property
    def status(self):
        return self.state.status

    @property
    def actions(self):
        """The delivered actions, with each `PressKey` reduced to its key."""
        return [action.key if isinstance(action, PressKey) else action for _, action in self.action_log]

    @property
    def submit_times(self):
        return [timestamp for timestamp, _ in self.prompts]

    def add_stop(self, kind=StopKind.LIMIT, resets_in=3600, duration=None, has_menu=False, cause=None):
        """Stop the turn, and refuse prompts for `duration` seconds or until the reset. Return the reset time."""
        resets_at = self.now + resets_in if kind is StopKind.LIMIT and resets_in is not None else None
        self.turn = TurnState.STOPPED
        self.stop = Stop(cause or DEFAULT_CAUSES[kind], self.now, resets_at, self.is_recorded, f"{kind} {resets_at}")
        self.refuses_until = self.now + duration if duration is not None else resets_at or 0
        if has_menu:
            self.update_screen(focus=Focus.LIMIT_MENU)
        return resets_at

    def queue_messages(self, *texts, due_at=None, check=None):
        """Queue `texts`. `check` guards the first, and ends with `check_exit_code` as soon as that is not None."""
        self.queued_messages += tuple(
            QueuedMessage(text, FOLLOW_UP_PREFIX + text, self.now, due_at, check=None if index else check)
            for index, text in enumerate(texts)
        )

    def update_screen(self, **changes):
        self.screen = replace(self.screen, **changes)

    @property
    def cursor_index(self):
        return len(self.text) - self.after_cursor_count

    def type_text(self, text):
        self.text = self.text[: self.cursor_index] + text + self.text[self.cursor_index :]

    def clear_input(self):
        self.text, self.after_cursor_count = "", 0

    def jump_clock(self, seconds):
        """Suspend the machine for `seconds`, or set its clock back if `seconds` is negative."""
        self.now, self.jump_seconds = self.now + seconds, self.jump_seconds + seconds

    def start_hang(self):
        self.buffered_actions = self.buffered_actions or []

    def end_hang(self):
        actions, self.buffered_actions = self.buffered_actions or [], None
        for action in actions:
            self.apply_action(action)

    def restart_monitor(self):
        """Kill the monitor, and start another from only what the store and the transcript contain."""
        resume, checkpoint = self.state.pending_resume, build_checkpoint(self.state)
        if resume and isinstance(resume.stage, Typing):
            resume = replace(resume, stage=Ready(self.now))
        if resume and isinstance(resume.stage, Sent):
            resume = replace(resume, stage=Sent(resume.stage.at))
        self.state = PolicyState(
            pending_resume=resume and round_trip(resume),
            limit_count=self.state.limit_count,
            typed_at=self.state.typed_at,
            is_forced=self.state.is_forced,
            is_delayed=self.state.is_delayed,
            queue_failure=self.state.queue_failure,
            notified_events=self.state.notified_events if self.state.queue_failure else frozenset(),
        )
        if checkpoint:
            assert DRAFT not in repr(checkpoint)
            self.state = restore_checkpoint(self.state, round_trip(checkpoint))
        self.snapshot_fields["prompts"], self.is_input_undelivered = tuple(self.prompts), False

    def build_observation(self, request=None):
        is_turn_visible = self.is_foreground and (self.is_recorded or not self.screen.is_scrolled_up)
        stop = self.stop if is_turn_visible and self.turn is TurnState.STOPPED else None
        stop = stop if stop is None or self.is_recorded else replace(stop, at=self.now)
        turn = self.turn if is_turn_visible else TurnState.OUT_OF_SIGHT
        screen = self.render_screen() if self.is_foreground else Screen()
        screen = None if self.backend_kind in (*HEADLESS_KINDS, BackendKind.TASK) else screen
        snapshot = TurnSnapshot(turn, stop, turn is TurnState.ENDED, auto_continue=self.auto_continue, screen=screen)
        shared = SharedState(
            queued_messages=self.queued_messages,
            instance=Instance(self.terminal is TerminalState.ATTACHED, 5, "this"),
            peers=self.peers,
            countdown_stopped_at=self.countdown_stopped_at,
            quota=self.quota,
            service_state=self.service_state,
            request=request,
            can_claim=self.can_claim,
            queue_hold=self.queue_hold,
            check_exit_code=self.check_exit_code if isinstance(self.state.stage, Checking) else None,
        )
        observation = Observation(
            snapshot=replace(snapshot, **self.snapshot_fields),
            backend_kind=self.backend_kind,
            terminal=self.terminal,
            blocking_reason=None if self.is_foreground else Reason.NOT_FOREGROUND,
            key_bindings=DEFAULT_KEY_BINDINGS,
            is_input_undelivered=self.is_input_undelivered,
            clock_jump_seconds=self.jump_seconds,
            shared=shared,
        )
        return replace(observation, **self.observation_fields)

    def render_screen(self):
        if self.screen.focus not in (Focus.INPUT, Focus.SHELL_MODE):
            return replace(self.screen, box=InputBox(), stash=StashState.HIDDEN)
        shows_hints = self.screen.stash is StashState.FREE or self.screen.hints
        return replace(
            self.screen,
            box=replace(self.screen.box, text=self.text, before_cursor=self.text[: self.cursor_index]),
            stash=StashState.USED if self.stash and shows_hints else self.screen.stash,
            may_show_completions=self.screen.may_show_completions or self.screen.stash is StashState.HIDDEN,
            is_working=self.turn is TurnState.WORKING,
        )

    def run_step(self, request=None):
        """Run one iteration of the monitor's loop, and return its action."""
        observation, self.jump_seconds, self.is_input_undelivered = self.build_observation(request), 0, False
        state, action = decide_action(self.state, observation, self.now, self.config)
        if isinstance(action, ClaimResumeSlot):
            observation = replace(observation, shared=replace(observation.shared, resume_slot=self.now))
            state, action = decide_action(self.state, observation, self.now, self.config)
        if request:
            self.request_results.append(get_request_result(self.state, state, observation, action))
        self.track_check(state, observation)
        is_sending = action == PressKey(Key.SUBMIT) or isinstance(action, SendMessage)
        if is_sending and state.follow_up and not state.pending_resume:
            message = self.queued_messages[0]
            assert self.can_claim and self.queue_hold is None
            assert message.check is None or message.id == self.passed_message_id
            self.queued_messages = (replace(self.queued_messages[0], claimed_at=self.now), *self.queued_messages[1:])
        self.state = state
        self.queued_messages = tuple(each for each in self.queued_messages if each.id not in state.delivered_ids)
        self.events += [report.event for report in state.reports if report.event]
        self.log_events += [report.log_event for report in state.reports if report.log_event]
        self.execute_action(action)
        return action

    def track_check(self, state, observation):
        """Count the checks that `state` starts, and remember the one that `observation` shows to have passed."""
        if observation.shared.check_exit_code == 0:
            self.passed_message_id = self.state.follow_up.message.id
        if isinstance(state.stage, Checking) and state.stage != self.state.stage:
            self.check_count, self.passed_message_id = self.check_count + 1, None
        if self.turn is TurnState.WORKING and not isinstance(state.stage, Sent):
            self.passed_message_id = None

    def execute_action(self, action):
        if isinstance(action, Terminate | StopMonitoring):
            self.final_action = action
        elif isinstance(action, Suspend):
            self.is_foreground = False
        elif self.undelivered_key_count and isinstance(action, PressKey | PasteText | SendMessage):
            self.undelivered_key_count, self.is_input_undelivered = self.undelivered_key_count - 1, True
        elif action:
            assert self.is_foreground and self.service_state is ServiceState.ENABLED
            self.action_log.append((self.now, action))
            if self.buffered_actions is None:
                self.apply_action(action)
            else:
                self.buffered_actions.append(action)

    def run_for(self, seconds, poll_seconds=5, max_actions=None):
        """Run the monitor's loop for `seconds`, or until `max_actions` further actions have been delivered."""
        deadline, action_limit = self.now + seconds, max_actions and len(self.action_log) + max_actions
        while self.now < deadline and not self.final_action and len(self.action_log) != action_limit:
            self.run_step()
            next_decision_at = max(self.state.next_decision_at or deadline, self.now + 0.01)
            self.now = min(deadline, self.now + poll_seconds, next_decision_at)

    def run_until(self, expected):
        """Run the monitor's loop up to and including the first action of the type, or with the key, `expected`."""
        for _ in range(10_000):
            action = self.run_step()
            if expected in (type(action), isinstance(action, PressKey) and action.key):
                return
            self.now = self.state.next_decision_at or self.now + 5
        raise AssertionError(f"expected the action {expected}, but the state is {self.state}")

    def run_actions(self, total_count):
        """Run the monitor's loop until `total_count` actions have been delivered."""
        deadline = self.now + 86400
        while len(self.action_log) < total_count:
            assert self.now < deadline and not self.final_action, f"expected {total_count} actions: {self.actions}"
            self.run_for(60, max_actions=1)

    def apply_action(self, action):
        match action:
            case SendMessage(message):
                assert self.screen.focus is Focus.INPUT
                assert self.auto_continue is not AutoContinueState.COUNTING, "the countdown would send a second message"
                if not message.startswith("/"):  # The test supplies a slash command's result.
                    self.text = message
                    self.submit_input()
            case PressKey(Key.CLOSE_DIALOG):
                assert self.screen.focus in (Focus.LIMIT_MENU, Focus.USAGE_PANEL, Focus.SUMMARY_CHOICE)
                self.update_screen(focus=Focus.INPUT)
            case PressKey(Key.LEAVE_AGENTS):
                assert self.screen.focus is Focus.AGENTS
                self.update_screen(focus=Focus.INPUT)
            case PasteText(text):
                assert self.screen.focus is Focus.INPUT and not text.startswith("/")
                self.type_text(text)
            case PressKey(key, repeat_count):
                assert self.screen.focus is Focus.INPUT
                self.apply_key(key, repeat_count)

    def apply_key(self, key, repeat_count):
        cursor = self.cursor_index
        if key is Key.JUMP_TO_BOTTOM:
            self.update_screen(is_scrolled_up=False)
        elif key in (Key.ERASE_LINE, Key.BACKSPACE):
            start = cursor - repeat_count if key is Key.BACKSPACE else self.find_row_start(cursor)
            assert start >= 0 and not set(self.text[start:cursor]) & set(DRAFT)
            self.text = self.text[:start] + self.text[cursor:]
        elif key is Key.DELETE:
            end = cursor + repeat_count
            assert repeat_count <= self.after_cursor_count and not set(self.text[cursor:end]) & set(DRAFT)
            self.text = self.text[:cursor] + self.text[end:]
            self.after_cursor_count -= repeat_count
        elif key is Key.MOVE_RIGHT:
            self.after_cursor_count = max(0, self.after_cursor_count - repeat_count)
        elif key is Key.MOVE_LEFT:
            assert repeat_count <= cursor
            self.after_cursor_count += repeat_count
        elif key is Key.STASH:
            assert not (self.text and self.stash)
            self.text, self.after_cursor_count, self.stash = self.stash or "", 0, self.text or None
        elif key is Key.CLOSE_LIST:
            assert self.text and self.terminal is not TerminalState.ATTACHED
            self.update_screen(
                **{"is_vim_insert": False} if self.screen.is_vim_insert else {"hints": "? for shortcuts"}
            )
        elif key is Key.STOP_COUNTDOWN_UNDER_DRAFT:
            screen = self.render_screen()
            assert screen.stash is StashState.USED and self.auto_continue is AutoContinueState.COUNTING
            assert screen.hints or not screen.may_show_completions, "Ctrl+C erases a draft with an open completion list"
            self.auto_continue = AutoContinueState.CANCELLED
        elif key is Key.STOP_COUNTDOWN:
            assert self.auto_continue is AutoContinueState.COUNTING
            assert not self.text and self.turn is not TurnState.WORKING
            self.auto_continue = self.auto_continue if self.screen.is_vim_insert else AutoContinueState.CANCELLED
            self.update_screen(is_vim_insert=False)
        else:
            self.submit_input()

    def find_row_start(self, cursor):
        return self.text.rfind("\n", 0, cursor - 1) + 1

    def submit_input(self):
        assert DRAFT not in self.text
        if self.blocks_prompts:  # The stashed draft is restored, with the message on the next line.
            self.text, self.stash = "\n".join(filter(None, [self.stash, self.text])), None
            self.snapshot_fields["blocked_at"], self.after_cursor_count = self.now + 0.001, 0
            return
        self.snapshot_fields.pop("blocked_at", None)
        assert self.turn is (TurnState.ENDED if self.text.startswith(FOLLOW_UP_PREFIX) else TurnState.STOPPED)
        text, self.auto_continue = self.text.strip(), AutoContinueState.NONE
        self.prompts.append((self.now, hash_text(text)))
        self.text, self.after_cursor_count, self.stash = self.stash or "", 0, None
        if text.startswith(FOLLOW_UP_PREFIX):
            self.accepted.append(text.removeprefix(FOLLOW_UP_PREFIX))
            self.turn = TurnState.WORKING
        elif self.now < self.refuses_until:
            self.stop = replace(self.stop, at=self.now + 0.001)
        else:
            self.accepted.append(text)
            self.turn = TurnState.ENDED


class ScrollingModel(Model):
    """An input box of `box_height` rows that scrolls to center the cursor, as in the fullscreen renderer."""

    def __init__(self, box_height=3, **config):
        super().__init__(**config)
        self.box_height = box_height
        self.update_screen(height=18, width=ROW_WIDTH + 4)

    def list_row_starts(self):
        starts = [0]
        for index, character in enumerate(self.text, 1):
            if character == "\n" or index - starts[-1] == ROW_WIDTH:
                starts.append(index)
        return starts

    def find_row_start(self, cursor):
        return max((start for start in self.list_row_starts() if start < cursor), default=0)

    def render_screen(self):
        starts, cursor = self.list_row_starts(), self.cursor_index
        rows = [self.text[start:end].rstrip() for start, end in zip(starts, [*starts[1:], None], strict=True)]
        cursor_row = sum(start <= cursor for start in starts) - 1
        top_row = max(0, min(cursor_row - self.box_height // 2, len(rows) - self.box_height))
        before_cursor = "\n".join([*rows[top_row:cursor_row], self.text[starts[cursor_row] : cursor]])
        rows_below = max(0, len(rows) - top_row - self.box_height)
        visible_text = "\n".join(rows[top_row : top_row + self.box_height])
        box = InputBox(visible_text, before_cursor, top_row, rows_below=rows_below)
        return replace(super().render_screen(), box=box)


def add_peer(model, stage=None, **instance_fields):
    resume = PendingResume(model.stop, stage or Scheduled(), model.now, model.now)
    model.peers = (replace(Instance(True, 9, "other", pending_resume=resume), **instance_fields),)


def build_superseded_model(terminal=TerminalState.NONE, backend_kind=BackendKind.PRIVATE_PANE, **stop):
    model = Model(backend_kind=backend_kind)
    model.terminal = terminal
    model.add_stop(**stop)
    model.run_for(60)
    add_peer(model)
    return model
