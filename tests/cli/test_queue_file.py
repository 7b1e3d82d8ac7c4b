"""The text of `then --edit`, its merge, and the editor's failures."""

from copy import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from store.fixtures import load_texts, state_directory

from claude_restarter.claude.messages import find_message_problem, sanitize_message
from claude_restarter.cli.queue_editor import QueueSyntaxError, format_queue_file, merge_queues, parse_queue_file
from claude_restarter.policy.state import QueuedMessage
from claude_restarter.store import messages

__all__ = ["state_directory"]

FRAGMENTS = st.lists(st.sampled_from(["a", " ", "\n", "|", "#", "\\", "--if", "--at", "-", "é", "/"]), min_size=1)
TEXTS = FRAGMENTS.map("".join).map(sanitize_message).filter(lambda text: not find_message_problem(text))


def parse_entries(text):
    return [(each.text, each.due_at, each.check) for each in parse_queue_file(text, float, 0)]


def build_queue(*texts):
    return [QueuedMessage(text, text, 0) for text in texts]


@given(st.lists(st.tuples(TEXTS, st.sampled_from([None, 5.0]), st.none() | TEXTS), max_size=4))
def test_queue_survives_round_trip(entries):
    queue = [QueuedMessage("", text, 0, due_at, check=check) for text, due_at, check in entries]
    assert parse_entries(format_queue_file(queue, str)) == entries


def test_preconditions_of_deleted_message_guard_next_one():
    assert parse_entries("--at 9\n--if pytest\n\n--at 5\ndeploy\r\n  tidy up\r\n|\r\n| now\n--if false") == [
        ("deploy", 9, "pytest"),
        ("tidy up\n\nnow", None, None),
    ]


@pytest.mark.parametrize(
    "text", ["a\n\n| b", "\n\n--at soon\nb", "\n--if a\n--if b\nc", "\n\n--iff a", "\n\n--if", "\n\nexit", "\n\n\udcff"]
)
def test_error_names_line(text):
    with pytest.raises(QueueSyntaxError, match="line 3"):
        parse_entries(text)


def test_merge_keeps_what_changed_meanwhile():
    original = build_queue("sent", "claimed", "deleted", "kept")
    claimed = replace(original[1], claimed_at=5)
    current = [*build_queue("first"), claimed, *original[2:], *build_queue("last")]
    merged = merge_queues(original, parse_queue_file("kept\nnew\nsent\nclaimed", float, 0), current)
    assert [each.text for each in merged] == ["first", "kept", "new", "claimed", "last"]
    assert merged[3] == claimed


def test_reworded_messages_still_share_their_check():
    original = [QueuedMessage("1", "fix", 1), QueuedMessage("2", "PR", 2, check="x"), QueuedMessage("3", "deploy", 2)]
    merged = merge_queues(original, parse_queue_file("fix\n--if x\nopen a PR\ndeploy it", float, 1), original)
    assert [each.queued_at for each in merged] == [1, 2, 2]


def edit_with(sandbox, script, expected_exit_code=0, **variables):
    messages.add_messages("a", messages.create_messages(["one", "two"], check="pytest"))
    editor = sandbox.write_executable("my editor", f"import sys\npath = sys.argv[1]\n{script}")
    environment = sandbox.env | {"EDITOR": f"'{editor}'"} | variables
    return sandbox.run_cli("then", "--edit", env=environment, expected_exit_code=expected_exit_code)


@pytest.mark.usefixtures("state_directory")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_is_read_as_editors_save_it(sandbox, encoding):
    script = "text = open(path).read().replace('two', 'twø')\n"
    script += f"open(path, 'w', encoding={encoding!r}, newline='\\r\\n').write(text)"
    edit_with(sandbox, script)
    assert [(each.text, each.check) for each in messages.load_queue("a")] == [("one", "pytest"), ("twø", None)]


@pytest.mark.usefixtures("state_directory")
@pytest.mark.parametrize(
    ("script", "variables"),
    [
        ("open(path, 'a').write('--at never\\nmine')", {}),
        ("open(path, 'ab').write(b'mine \\xe9')", {}),
        ("open(path, 'a').write('mine'); sys.exit(1)", {}),
        ("open(path, 'a').write('--if rm x\\nmine')", {"CLAUDECODE": "1"}),
    ],
)
def test_unusable_file_is_kept_and_named(sandbox, script, variables):
    stderr = edit_with(sandbox, script, 1, **variables).stderr
    (path,) = sandbox.find_state_files("conversations/queue-*")
    assert str(path) in stderr and b"mine" in Path(path).read_bytes() and path.stat().st_mode & 0o777 == 0o600
    assert (load_texts("a"), messages.load_holds()) == (["one", "two"], set())
