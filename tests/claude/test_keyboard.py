import pytest

from claude_restarter.claude.keyboard import Key, parse_key_bindings


def parse_contexts(**contexts):
    return parse_key_bindings({"bindings": [{"context": name, "bindings": keys} for name, keys in contexts.items()]})


@pytest.mark.parametrize(
    ("contexts", "key", "expected"),
    [
        ({}, Key.SUBMIT, "\r"),
        ({}, Key.JUMP_TO_BOTTOM, "\x1b[1;5F"),
        ({"Chat": {"enter": "chat:newline"}}, Key.SUBMIT, "\x18\r"),
        ({"Chat": {"Return": "chat:newline", "Meta+Enter": "chat:submit"}}, Key.SUBMIT, "\x1b[13;3u"),
        ({"Chat": {"enter": None, "f5": "chat:submit", "ctrl+x ctrl+p": "chat:submit"}}, Key.SUBMIT, "\x18\x10"),
        ({"Chat": {"enter": None, "ctrl+c": "chat:submit", "ctrl+x": "chat:undo"}}, Key.SUBMIT, None),
        ({"Chat": {"enter": None, "ctrl+x enter": None}, "Select": {"ctrl+q": "chat:submit"}}, Key.SUBMIT, None),
        ({"Chat": {"ctrl+s": "chat:submit"}}, Key.STASH, None),
        ({"Global": {"control+s": "chat:submit"}}, Key.STASH, None),
        ({"Chat": {"ctrl+s ctrl+s": "chat:submit"}}, Key.STASH, None),
        ({"Chat": {"ctrl+s": "chat:submit", "ctrl+shift+k": "chat:stash"}}, Key.STASH, "\x1b[107;6u"),
        ({"Chat": {"ctrl+u": "chat:submit"}}, Key.ERASE_LINE, None),
        ({"Chat": {"ctrl+u": None}}, Key.ERASE_LINE, "\x15"),
        ({"Select": {"escape": None, "q": "select:cancel"}}, Key.CLOSE_DIALOG, "\x1b"),
        ({"Select": {"esc": "select:accept"}}, Key.CLOSE_DIALOG, None),
        ({"Confirmation": {"escape": "confirm:yes"}}, Key.CLOSE_DIALOG, None),
        ({"Confirmation": {"escape": None, "ctrl+g": "confirm:no"}}, Key.CLOSE_DIALOG, "\x07"),
        ({"Confirmation": {"escape": None, "enter": "confirm:no"}}, Key.CLOSE_DIALOG, None),
        ({"Confirmation": {"escape": None, "1": "confirm:no"}}, Key.CLOSE_DIALOG, None),
        ({"Chat": {"escape": None}}, Key.STOP_COUNTDOWN, "\x03"),
    ],
)
def test_key_resolves_to_unambiguous_sequence(contexts, key, expected):
    assert parse_contexts(**contexts).get(key) == expected


@pytest.mark.parametrize(
    "content", [{"bindings": 1}, {"bindings": [{"bindings": {"enter": None}}]}, {"bindings": [[]]}]
)
def test_malformed_file_is_ignored(content):
    assert parse_key_bindings(content) == parse_key_bindings({})
