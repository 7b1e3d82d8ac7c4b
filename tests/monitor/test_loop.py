"""`Monitor.run_loop` with a real store, and a backend that simulates Claude Code and the clock."""

import re
import shutil
from copy import replace
from types import SimpleNamespace

import pytest
from store.fixtures import block_writes, build_record, find_files_containing, load_records, load_texts

from claude_restarter import paths
from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.tracking import Conversation
from claude_restarter.monitor import control, discovery, loop
from claude_restarter.monitor.backend import ActionResult, ObservationResult, get_process_details
from claude_restarter.policy.observation import BackendKind
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import PasteText, PressKey, Ready, SendMessage, Sent, Status
from claude_restarter.store import database, messages, sessions
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.system.polling import PollSources
from support.model import DRAFT, Model

CONVERSATION_ID = "abc"
FOLLOW_UP = "then run the tests"
ENTER = PressKey(Key.SUBMIT)
BACKEND_KINDS = pytest.mark.parametrize(
    "backend_kind", [BackendKind.PRIVATE_PANE, BackendKind.RUN], ids=["pane", "headless"]
)


class FakeBackend:
    """A `Backend` for `model`, with its own `monitor`. Each poll advances the model's clock by one second."""

    def __init__(self, model, record):
        self.model, self.process_details = model, get_process_details(record)
        self.monitor = loop.Monitor(record, control.open_channel(record.id), ConfigFile())
        self.executed_actions = []
        self.intercept_action = lambda action: None  # An `ActionResult` that it returns replaces the execution.
        self.intercept_observation = lambda: None
        self._end_time = 0

    def run_for(self, seconds):
        self._end_time = self.model.now + seconds + 1
        self.monitor.run_loop(self)

    def is_finished(self, state):
        return self.model.now >= self._end_time

    def show_status(self, context):
        return 0

    def get_poll_sources(self, context):
        return PollSources(deadline=0)

    def handle_poll(self, context, changed_paths, has_control_event):
        self.model.now += 1
        return True

    def observe_session(self, context):
        self.intercept_observation()
        observation, prompts = self.model.build_observation(), tuple(self.model.prompts)
        snapshot = replace(observation.snapshot, prompts=prompts, prompted_at=prompts[-1][0] if prompts else 0)
        observation = replace(observation, snapshot=snapshot, accepts_messages=True)
        return ObservationResult(observation, Conversation(CONVERSATION_ID))

    def execute_action(self, action, config):
        if isinstance(action, PressKey | PasteText | SendMessage):
            if result := self.intercept_action(action):
                return result
            self.executed_actions.append(action)
            self.model.execute_action(action)
        return ActionResult.EXECUTED


@pytest.fixture
def start_backend(state_directory, monkeypatch):
    """Return a function that starts a `FakeBackend`, for a new session or as the successor of `predecessor`."""
    backends = []

    def start_backend(backend_kind=BackendKind.PRIVATE_PANE, predecessor=None):
        if predecessor:
            predecessor.monitor.release_resources()
            predecessor.monitor.control.close_channel()
            model, record = predecessor.model, load_records()["3f2a"]
        else:
            model = Model(backend_kind=backend_kind)
            record = build_record(conversation_id=CONVERSATION_ID, started_at=5, status=Status(), pending_resume=None)
            sessions.save_record(record)
        monkeypatch.setattr(loop, "time", SimpleNamespace(time=lambda: model.now))
        backends.append(FakeBackend(model, record))
        return backends[-1]

    yield start_backend
    for backend in backends:
        backend.monitor.close(None)


def is_submission(action):
    return action == ENTER or isinstance(action, SendMessage)


def run_until_action(backend, predicate):
    """Run the loop up to and including the first action that satisfies `predicate`."""
    for _ in range(120):
        backend.run_for(1)
        if any(map(predicate, backend.executed_actions)):
            return
    raise AssertionError(f"no matching action in {backend.executed_actions}")


@pytest.mark.parametrize("steps_before_failure", range(6))
@BACKEND_KINDS
def test_follow_up_is_not_sent_while_commit_fails_and_is_sent_once_afterwards(
    start_backend, backend_kind, steps_before_failure
):
    backend = start_backend(backend_kind)
    messages.add_messages(CONVERSATION_ID, messages.create_messages([FOLLOW_UP]))
    backend.run_for(steps_before_failure)
    action_count = len(backend.executed_actions)
    with block_writes():
        backend.run_for(30)
    assert not [
        each for each in backend.executed_actions[action_count:] if is_submission(each) or type(each) is PasteText
    ]
    if not backend.model.accepted:
        assert backend.monitor.state.status == Status(SessionState.HELD, Reason.STORE_UNWRITABLE)
    backend.run_for(60)
    assert (backend.model.accepted, load_texts(CONVERSATION_ID)) == (["run the tests"], [])


def test_enter_is_not_pressed_if_claim_fails_after_paste(start_backend):
    backend = start_backend()
    messages.add_messages(CONVERSATION_ID, messages.create_messages([FOLLOW_UP]))
    run_until_action(backend, lambda action: isinstance(action, PasteText))
    with block_writes():
        backend.run_for(30)
    assert (backend.model.accepted, backend.model.text) == ([], "")
    backend.run_for(60)
    assert backend.model.accepted == ["run the tests"]


@BACKEND_KINDS
def test_message_removed_just_before_claim_is_not_sent(start_backend, monkeypatch, backend_kind):
    backend, save_record = start_backend(backend_kind), sessions.save_record

    def clear_queue_and_save(record, lifecycle, delivered_ids=(), claim=None):
        if claim:
            messages.clear_queue(CONVERSATION_ID)
        save_record(record, lifecycle, delivered_ids, claim)

    monkeypatch.setattr(sessions, "save_record", clear_queue_and_save)
    messages.add_messages(CONVERSATION_ID, messages.create_messages([FOLLOW_UP]))
    backend.run_for(60)
    assert (backend.model.accepted, backend.model.text, load_texts(CONVERSATION_ID)) == ([], "", [])


@BACKEND_KINDS
def test_claim_is_committed_before_submission_and_successor_does_not_resend(start_backend, backend_kind):
    backend, claim_times = start_backend(backend_kind), []

    def record_claim_time(action):
        if is_submission(action):
            claim_times.append(messages.load_queue(CONVERSATION_ID)[0].claimed_at)

    backend.intercept_action = record_claim_time
    messages.add_messages(CONVERSATION_ID, messages.create_messages([FOLLOW_UP]))
    run_until_action(backend, is_submission)
    assert claim_times == backend.model.submit_times
    successor = start_backend(predecessor=backend)
    successor.run_for(30)
    assert (successor.executed_actions, load_texts(CONVERSATION_ID)) == ([], [])


@BACKEND_KINDS
def test_resume_proceeds_from_memory_while_commit_fails(sandbox, start_backend, backend_kind):
    backend = start_backend(backend_kind)
    backend.model.add_stop(resets_in=10)
    with block_writes():
        backend.run_for(120)
    assert backend.model.accepted == [backend.monitor.config.retry_message]
    assert sandbox.read_log().count("resuming still works") == 1


def test_record_and_checkpoint_are_committed_before_each_action(start_backend):
    backend, stored_records = start_backend(), []
    backend.intercept_action = lambda action: stored_records.append(load_records()["3f2a"])
    backend.model.type_text(DRAFT)
    backend.model.add_stop(resets_in=10)
    backend.run_for(120)
    message = backend.monitor.config.retry_message
    assert backend.executed_actions == [PressKey(Key.STASH), PasteText(f"{message} "), ENTER]
    at_stash, at_paste, at_enter = stored_records
    assert at_stash.input_checkpoint.stashed_draft and isinstance(at_stash.pending_resume.stage, Ready)
    assert at_paste.input_checkpoint.stashed_draft and at_paste.input_checkpoint.own_text
    assert isinstance(at_enter.pending_resume.stage, Sent)
    assert load_records()["3f2a"].input_checkpoint is None


def test_successor_does_not_take_pasted_message_for_draft(start_backend):
    backend = start_backend()
    backend.model.type_text(DRAFT)
    backend.model.add_stop(resets_in=10)
    run_until_action(backend, lambda action: isinstance(action, PasteText))
    start_backend(predecessor=backend).run_for(120)
    assert (backend.model.accepted, backend.model.text) == ([backend.monitor.config.retry_message], DRAFT)


@pytest.mark.parametrize("is_follow_up", [False, True], ids=["resume", "follow-up"])
@pytest.mark.parametrize("action_type", [PasteText, PressKey], ids=["paste", "enter"])
def test_action_that_was_not_executed_is_retried(start_backend, action_type, is_follow_up):
    backend, results = start_backend(), [ActionResult.NOT_EXECUTED]
    backend.intercept_action = lambda action: results.pop() if results and isinstance(action, action_type) else None
    if is_follow_up:
        messages.add_messages(CONVERSATION_ID, messages.create_messages([FOLLOW_UP]))
    else:
        backend.model.add_stop(resets_in=10)
    backend.run_for(120)
    expected_text = FOLLOW_UP if is_follow_up else backend.monitor.config.retry_message
    assert (results, backend.executed_actions) == ([], [PasteText(f"{expected_text} "), ENTER])


def test_banner_and_draft_never_reach_database_or_log(start_backend):
    backend, leaking_files = start_backend(), []
    backend.intercept_observation = lambda: leaking_files.extend(
        find_files_containing(DRAFT) + find_files_containing("sk-made-up")
    )
    backend.model.type_text(DRAFT)
    backend.model.add_stop(resets_in=10)
    backend.model.stop = replace(backend.model.stop, banner="limit for key sk-made-up")
    backend.run_for(120)
    assert (len(backend.model.accepted), backend.model.text, leaking_files) == (1, DRAFT, [])


@pytest.mark.parametrize("finder", ["monitor", "command"])
@pytest.mark.parametrize("content", [b"x" * 4096, b""], ids=["overwritten", "empty"])
def test_record_is_written_again_after_database_is_moved_aside(start_backend, finder, content):
    backend = start_backend()
    backend.model.add_stop()
    backend.run_for(5)
    records = load_records()
    paths.get_database_file().write_bytes(content)
    if finder == "command":
        assert discovery.list_sessions().problems
    backend.run_for(3)
    assert load_records() == records and len(database.list_damaged_files()) == 1


def test_record_and_channel_are_restored_after_state_directory_is_deleted(start_backend, state_directory):
    backend = start_backend()
    backend.model.add_stop()
    backend.run_for(5)
    records = load_records()
    shutil.rmtree(state_directory)
    backend.run_for(3)
    assert load_records() == records and control.has_monitor("3f2a")


def test_record_is_written_again_if_new_database_reuses_inode(sandbox, start_backend):
    backend, path = start_backend(), paths.get_database_file()
    backend.model.add_stop()
    backend.run_for(5)
    # The file system usually assigns a deleted file's inode to the next file. This forces that outcome.
    old_path = path.rename(sandbox.home / "old.db")
    sessions.save_record(build_record("bbbb"))
    old_path.write_bytes(path.read_bytes())
    old_path.replace(path)
    backend.run_for(3)
    assert load_records().keys() == {"3f2a", "bbbb"}


def test_exception_is_logged_with_location_and_without_message(sandbox, start_backend):
    def raise_error():
        raise KeyError("sk-made-up")

    backend = start_backend()
    backend.intercept_observation = raise_error
    with pytest.raises(KeyError):
        backend.run_for(1)
    pattern = r"KeyError at monitor/test_loop.py:\d+ in raise_error, .*from monitor/loop.py:\d+ in run_loop\n"
    assert re.search(pattern, sandbox.read_log()) and "sk-made-up" not in sandbox.read_log()
