"""Random screens, clock jumps, requests and monitor kills. The model asserts that every key is safe."""

import random
from copy import replace
from types import NoneType

import pytest

from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus
from claude_restarter.claude.stops import StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.config import Config
from claude_restarter.policy import transitions
from claude_restarter.policy.observation import Instance, Request, ServiceState
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.retry import INTERRUPTED_MESSAGE
from claude_restarter.policy.state import Cancelled, PasteText, PendingResume, Ready, Scheduled, Sent
from support.model import DRAFT, Model

# These can happen while Claude Code hangs.
EXTERNAL_CHANGES = ["foreground", "service", "clock", "request", "peer"]
CHANGES = [*EXTERNAL_CHANGES, "stop", "stop", "focus", "draft", "scroll", "turn", "auto-continue", "hang"]
CHANGES += ["undelivered key", "kill"]
QUEUE_CHANGES = [*CHANGES, "queue", "queue", "store", "turn", "turn", "kill", "check", "check", "hold"]
STATES_WITHOUT_REASON = (SessionState.WATCHING, SessionState.WORKING, SessionState.WAITING, SessionState.RESUMING)


def apply_random_change(model, generator, changes=CHANGES):
    """Apply one of `changes` by the user, Claude Code or the machine. Return whether it was a new stop."""
    choose, change = generator.choice, generator.choice(changes)
    if change not in EXTERNAL_CHANGES:
        model.end_hang()
    match change:
        case "stop":
            kind = choose([StopKind.LIMIT, StopKind.LIMIT, StopKind.ERROR, StopKind.NEEDS_USER])
            model.add_stop(kind, choose([None, -30, 5, 200]), choose([None, 0, 400]), has_menu=choose([True, False]))
            model.snapshot_fields = choose([{}, {}, {"is_stop_inherited": True}])
            return True
        case "focus":
            model.update_screen(focus=choose([*Focus, *[Focus.INPUT] * 7]))
        case "draft":
            choose([model.clear_input, lambda: model.type_text(DRAFT)])()
        case "scroll":
            model.update_screen(is_scrolled_up=not model.screen.is_scrolled_up)
        case "foreground":
            model.is_foreground = choose([True, True, False])
        case "service":
            model.service_state = choose([ServiceState.ENABLED, ServiceState.ENABLED, ServiceState.DISABLED])
            model.config = replace(model.config, max_retries=choose([1, 100, 100]))
        case "clock":
            model.jump_clock(choose([-7200, -20, 20, 7200]))
        case "turn":
            model.turn = choose([TurnState.WORKING, TurnState.ENDED, TurnState.ELSEWHERE])
            model.snapshot_fields = choose([{}, {}, {"continued_at": model.now}])
        case "auto-continue":
            model.auto_continue = choose(list(AutoContinueState))
        case "hang":
            model.start_hang()
        case "undelivered key":
            model.undelivered_key_count = choose([1, 1, 3])
        case "kill":
            model.restart_monitor()
        case "request":
            model.run_step(choose(list(Request)))
        case "peer":
            stage = choose([Scheduled(), Cancelled(Reason.CANCELLED)])
            resume = model.stop and PendingResume(model.stop, stage, 0, 0)
            model.peers = choose([(), (), (Instance(True, 9, choose(["other", None]), pending_resume=resume),)])
        case "queue":
            model.queue_messages(f"step {generator.getrandbits(32)}", check=choose([None, None, "pytest"]))
        case "check":
            model.check_exit_code = choose([None, 0, 0, 1])
        case "hold":
            model.queue_hold = choose([None, None, None, Reason.PAUSED_BY_USER])
        case "store":
            model.can_claim = choose([True, True, False])
    return False


def run_random_interval(model, generator):
    """Run the monitor for a random time. In half of the cases, stop between two keys."""
    model.final_action = None
    model.run_for(generator.choice([0.1, 0.4, 3, 40, 40]), poll_seconds=10, max_actions=generator.choice([1, None]))


def run_random_session(seed, is_recorded, starts_at_paste=False):
    generator = random.Random(seed)
    model = Model(is_recorded, margin_seconds=2, retry_message=generator.choice([Config().retry_message, "one\ntwo"]))
    accepted_count_at_stop = 0
    if starts_at_paste:
        model.add_stop(resets_in=1)
        model.run_until(PasteText)
    for _ in range(2 if starts_at_paste else 50):
        if apply_random_change(model, generator):
            accepted_count_at_stop = len(model.accepted)
        run_random_interval(model, generator)
        state, status = model.state, model.status
        assert len(model.accepted) <= accepted_count_at_stop + 1, seed
        if status.state is SessionState.WAITING:
            assert state.next_decision_at <= status.due_at or status.due_at < model.now, seed
        assert status.reason or status.state in STATES_WITHOUT_REASON, seed
        assert status.state is not SessionState.WATCHING or state.pending_resume is None or status.reason, seed
    return model


def run_random_queue(seed):
    """Run a session with follow-ups and a store that fails, in which the transcript records every prompt."""
    generator, model = random.Random(seed), Model(margin_seconds=2)
    for _ in range(50):
        apply_random_change(model, generator, QUEUE_CHANGES)
        model.snapshot_fields["prompts"] = tuple(model.prompts)
        run_random_interval(model, generator)
    return model


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("batch", range(2))
def test_random_session_is_safe_and_never_blocks_without_reason(is_recorded, batch):
    resume_count = 0
    for seed in range(batch * 100, batch * 100 + 100):
        model = run_random_session(seed, is_recorded)
        resume_count += len(model.accepted)
        assert set(model.accepted) <= {model.config.retry_message, Config().error_message, INTERRUPTED_MESSAGE}, seed
        # With every blocking condition removed, the work must resume.
        model.end_hang()
        model.is_foreground, model.service_state, model.peers = True, ServiceState.ENABLED, ()
        model.stash, model.auto_continue, model.refuses_until = None, AutoContinueState.NONE, 0
        model.snapshot_fields = {}
        model.update_screen(focus=Focus.INPUT, is_scrolled_up=False)
        model.clear_input()
        model.run_for(6 * 3600, poll_seconds=1800)
        is_final = model.status.state in (SessionState.CANCELLED, SessionState.GIVEN_UP, SessionState.NEEDS_USER)
        assert model.turn is not TurnState.STOPPED or is_final or model.status.reason is Reason.KEY_UNCONFIRMED, seed
    assert resume_count > 10


def test_random_session_sends_each_follow_up_at_most_once():
    sent_count = 0
    for seed in range(100):
        follow_ups = [text for text in run_random_queue(seed).accepted if text.startswith("step")]
        assert len(follow_ups) == len(set(follow_ups)), seed
        sent_count += len(follow_ups)
    assert sent_count > 10


def test_random_sessions_take_every_legal_transition(monkeypatch):
    taken, check_transition = set(), transitions.check_transition

    def record_transition(old, new):
        taken.add(tuple(type(message.stage) if message else NoneType for message in (old, new)))
        check_transition(old, new)

    monkeypatch.setattr(transitions, "check_transition", record_transition)
    for seed in range(200):
        run_random_session(seed, seed % 2 == 1)
    for seed in range(1500):
        run_random_session(seed, seed % 2 == 1, starts_at_paste=True)
    for seed in range(100):
        run_random_queue(seed)
    legal = {(source, target) for source, targets in transitions.LEGAL_TRANSITIONS.items() for target in targets}
    # The model reports an undelivered key immediately. `test_transitions.py` covers the rollback after a late report.
    assert {(source, target) for source, target in taken if source is not target} == legal - {(Sent, Ready)}
