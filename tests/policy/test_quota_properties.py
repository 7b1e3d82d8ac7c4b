"""Sessions that share a clock, a quota and an order, with random limits, usage, requests and monitor crashes."""

import math
import random
from collections import Counter
from copy import replace

import pytest

from claude_restarter.claude.messages import hash_text
from claude_restarter.claude.stops import StopCause, StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.claude.usage import Reading, Window, WindowKind
from claude_restarter.monitor.readings import RECENT_READING_COUNT
from claude_restarter.monitor.supervisor import RESTART_DELAY_SECONDS
from claude_restarter.policy import admission, forecast
from claude_restarter.policy.admission import RunningTurn
from claude_restarter.policy.observation import BackendKind, ModState, Predecessor, Quota, Request
from claude_restarter.policy.reasons import Reason, RequestResult
from claude_restarter.policy.retry import SETTLE_SECONDS
from claude_restarter.policy.state import Status
from support.model import FOLLOW_UP_PREFIX, Model

LIMIT_CAUSES = {WindowKind.FIVE_HOUR: StopCause.FIVE_HOUR_LIMIT, WindowKind.SEVEN_DAY: StopCause.WEEKLY_LIMIT}
PERCENT_PER_REQUEST = {WindowKind.FIVE_HOUR: 10, WindowKind.SEVEN_DAY: 2}
REQUEST_SECONDS = 20
# A change that is more recent than this may not have reached a monitor, or may have come after its paste.
PROPAGATION_SECONDS = RESTART_DELAY_SECONDS + 3
CHANGES = ["prompt", "prompt", "follow-up", "follow-up", "usage", "usage", "reserve", "lift", "now", "crash", "crash"]
CHANGES += ["exit"]
NEEDS_USER_PROBABILITY = 0.02  # For each request.


class Session(Model):
    """A Claude Code whose turns consist of requests against the quota of `simulation`."""

    def __init__(self, simulation, rank, backend_kind):
        super().__init__(backend_kind=backend_kind)
        self.simulation, self.rank = simulation, rank
        self.observation_fields = {"mod_state": ModState.LISTENING}
        self.remaining_request_count, self.next_request_at = 0, math.inf
        self.prompt_times, self.user_prompted_at = [], -math.inf
        self.is_now_requested = self.is_turn_forced = False
        self.busy_since = self.monitor_restarts_at = math.inf
        self.stored_status = Status()

    @property
    def needs_user(self):
        return self.turn is TurnState.STOPPED and self.stop.kind is StopKind.NEEDS_USER

    @property
    def has_work(self):
        return not self.needs_user and (self.turn is not TurnState.ENDED or bool(self.queued_messages))

    @property
    def has_monitor(self):
        return self.monitor_restarts_at == math.inf

    def build_predecessor(self):
        return Predecessor(str(self.rank), self.stored_status, self.state.is_delayed, self.state.is_stalled)

    def run_step(self, request=None):
        self.quota = self.simulation.build_quota(self)
        action = super().run_step(request)
        self.stored_status = self.status
        return action

    def submit_input(self):
        text, self.text = self.text.strip(), ""
        is_follow_up = text.startswith(FOLLOW_UP_PREFIX)
        assert self.turn is (TurnState.ENDED if is_follow_up else TurnState.STOPPED)
        self.is_turn_forced, self.is_now_requested = self.is_now_requested, False
        self.simulation.check_start(self, is_follow_up)
        self.prompts.append((self.now, hash_text(text)))
        # The mod cannot tell a message that was typed into a pane from the user's own.
        self.prompt_times = [] if self.backend_kind is BackendKind.PLUGIN else [*self.prompt_times, self.now]
        self.start_turn(self.simulation.generator.randint(1, 4) if is_follow_up else self.remaining_request_count)

    def submit_user_prompt(self, request_count):
        self.prompt_times, self.user_prompted_at = [*self.prompt_times, self.now], self.now
        self.is_turn_forced = self.is_now_requested = False
        self.start_turn(request_count)

    def start_turn(self, request_count):
        self.turn, self.remaining_request_count, self.next_request_at = TurnState.WORKING, request_count, self.now + 1
        self.snapshot_fields = {"has_transcript": True, "prompted_at": self.now, "prompts": tuple(self.prompts)}

    def stop_turn(self, cause, resets_at=None):
        self.add_stop(cause.kind, resets_at and resets_at - self.now, cause=cause)
        self.next_request_at, self.prompt_times = math.inf, []
        self.simulation.counts[cause] += 1

    def send_request(self):
        """Do what the mod and Claude Code do for one request."""
        simulation = self.simulation
        turn = RunningTurn(self.prompt_times, self.state.typed_at, self.state.is_forced)
        if admission.get_admission_deadline(turn, simulation.build_quota(self), self.now) is None:
            assert not self.is_turn_forced, "a turn that `now` started was paused"
            return self.stop_turn(StopCause.PAUSED)
        if full_window := simulation.find_full_window():
            return self.stop_turn(LIMIT_CAUSES[full_window.kind], full_window.resets_at)
        if simulation.generator.random() < NEEDS_USER_PROBABILITY:
            return self.stop_turn(StopCause.LOGGED_OUT)
        is_attended = self.now < self.user_prompted_at + admission.ATTENDED_SECONDS
        assert is_attended or self.is_turn_forced or not simulation.is_inside_reserve(), "a request used the reserve"
        simulation.add_usage(1)
        self.remaining_request_count -= 1
        self.snapshot_fields["is_answered"] = True
        self.next_request_at = self.now + REQUEST_SECONDS if self.remaining_request_count else math.inf
        self.turn = TurnState.WORKING if self.remaining_request_count else TurnState.ENDED
        return None


class Simulation:
    """An account and its sessions. Those with the highest rank are not named in the order."""

    def __init__(self, seed):
        self.generator, self.now, self.counts = random.Random(seed), 1_000_000.0, Counter()
        self.windows, self.readings, self.window_usages = {}, [], ()
        self.reserves, self.reserved_since = {}, math.inf
        backend_kinds = [BackendKind.PRIVATE_PANE, BackendKind.PLUGIN]
        self.sessions = [Session(self, rank, self.generator.choice(backend_kinds)) for rank in (0, 1, 2, 2)]

    def list_current_windows(self):
        return [window for window in self.windows.values() if window.resets_at > self.now]

    def find_full_window(self):
        full_windows = [window for window in self.list_current_windows() if window.used_percent >= 100]
        return max(full_windows, key=lambda window: window.resets_at, default=None)

    def is_inside_reserve(self):
        return any(
            each.kind in self.reserves and each.used_percent >= 100 - self.reserves[each.kind]
            for each in self.list_current_windows()
        )

    def add_usage(self, request_count):
        """Charge `request_count` requests, and record the reading. A window starts with its first request."""
        current = {window.kind: window for window in self.list_current_windows()}
        for kind in WindowKind:
            window = current.get(kind, Window(kind, 0, self.now + kind.duration_seconds))
            used_percent = min(100, window.used_percent + request_count * PERCENT_PER_REQUEST[kind])
            self.windows[kind] = replace(window, used_percent=used_percent)
        self.readings.append(Reading(self.now, "id", "/", None, 1, tuple(self.windows.values())))
        self.window_usages = forecast.summarize_windows(self.readings[-RECENT_READING_COUNT:], self.now)

    def build_quota(self, session):
        predecessors = tuple(each.build_predecessor() for each in self.sessions if each.rank < session.rank)
        return Quota(self.window_usages, self.reserves, predecessors)

    def check_start(self, session, is_follow_up):
        """Assert that `session` may submit a message now, judging by the simulation's state and not the policy's."""
        self.counts["forced start" if session.is_turn_forced else "start"] += 1
        if session.is_turn_forced:
            return
        assert self.now < self.reserved_since + PROPAGATION_SECONDS, "a message was sent inside the reserve"
        if self.find_full_window():
            return  # The message is refused, and spends nothing.
        for other in self.sessions:
            # A follow-up waits only for a session that has been stopped.
            is_relevant = other.rank < session.rank and (other.turn is TurnState.STOPPED or not is_follow_up)
            is_waiting = other.has_work and self.now >= other.busy_since + PROPAGATION_SECONDS
            is_out_of_order = is_relevant and is_waiting and not self.is_limit_still_in_force(other)
            assert not is_out_of_order, f"rank {session.rank} started before rank {other.rank}"

    def is_limit_still_in_force(self, session):
        """A reading that is concurrent with a stop does not show that its limit was lifted: it may be the older one."""
        is_before_reset = session.turn is TurnState.STOPPED and self.now < (session.stop.resets_at or 0)
        return is_before_reset and self.readings[-1].at <= session.stop.at + SETTLE_SECONDS

    def apply_random_change(self):
        generator = self.generator
        session = generator.choice(self.sessions)
        match generator.choice(CHANGES):
            case "prompt" if session.needs_user or not session.has_work:
                session.submit_user_prompt(generator.randint(2, 12))
            case "follow-up":
                session.queue_messages(f"step {generator.getrandbits(32)}")
            case "usage" if not self.find_full_window():
                self.add_usage(generator.randint(1, 8))
            case "reserve":
                self.reserves = generator.choice([{}, {WindowKind.FIVE_HOUR: 30}, {WindowKind.SEVEN_DAY: 60}])
            case "lift":
                self.windows = {kind: replace(window, used_percent=0) for kind, window in self.windows.items()}
                self.add_usage(1)
            case "now" if session.has_monitor and session.has_work and session.turn is not TurnState.WORKING:
                was_requested, session.is_now_requested = session.is_now_requested, True
                session.run_step(Request.NOW)
                session.is_now_requested &= was_requested or session.request_results[-1] is RequestResult.ACCEPTED
            case "crash" if session.has_monitor:
                session.monitor_restarts_at = self.now + RESTART_DELAY_SECONDS
            case "exit" if len(self.sessions) > 3:
                self.sessions.remove(session)

    def run_sessions(self):
        """Let each Claude Code and then each monitor act, in random order."""
        sessions = self.generator.sample(self.sessions, len(self.sessions))
        for session in sessions:
            if self.now >= session.next_request_at:
                session.send_request()
            session.busy_since = min(session.busy_since, self.now) if session.has_work else math.inf
        self.reserved_since = min(self.reserved_since, self.now) if self.is_inside_reserve() else math.inf
        for session in sessions:
            if self.now >= session.monitor_restarts_at:
                session.monitor_restarts_at = math.inf
                session.restart_monitor()
            if session.has_monitor:
                session.run_step()
                self.counts[session.status.reason] += 1

    def run_for(self, seconds):
        """Advance the clock only to deadlines, or by a second after a change, so that a missing deadline is a hang."""
        end_time = self.now + seconds
        while self.now < end_time:
            previous_states = [(each.stored_status, each.turn) for each in self.sessions]
            self.run_sessions()
            has_changed = previous_states != [(each.stored_status, each.turn) for each in self.sessions]
            deadlines = [end_time, self.now + 1 if has_changed else math.inf]
            for each in self.sessions:
                decision_at = each.state.next_decision_at if each.has_monitor else each.monitor_restarts_at
                deadlines += [each.next_request_at, decision_at or math.inf]
            self.now = max(min(deadlines), self.now + 0.01)
            for session in self.sessions:
                session.now = self.now


def run_simulation(seed):
    simulation = Simulation(seed)
    simulation.reserves = simulation.generator.choice([{}, {WindowKind.FIVE_HOUR: 30}])
    for session in simulation.sessions:
        session.submit_user_prompt(simulation.generator.randint(4, 12))
    for _ in range(25):
        simulation.run_for(simulation.generator.choice([1, 3, 30, 30, 200, 2 * 3600]))
        simulation.apply_random_change()
    simulation.run_for(120 * 86400)
    assert not [each.status for each in simulation.sessions if each.has_work], "a session waits for ever"
    return simulation.counts


@pytest.mark.parametrize("batch", range(2))
def test_random_sessions_keep_order_and_reserve_and_all_finish(batch):
    counts = Counter()
    for seed in range(batch * 40, batch * 40 + 40):
        try:
            counts += run_simulation(seed)
        except AssertionError as error:
            error.add_note(f"seed: {seed}")
            raise
    expected_cases = ["start", "forced start", Reason.ORDER, Reason.RESERVE]
    expected_cases += [StopCause.PAUSED, StopCause.FIVE_HOUR_LIMIT, StopCause.LOGGED_OUT]
    assert [case for case in expected_cases if counts[case] < 3] == []
