"""Editing the block in an rc file, and selecting the files that get it."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from claude_restarter.errors import RestarterError
from claude_restarter.formatting import UTF_16_BOMS
from claude_restarter.install import shells
from claude_restarter.install.rc_file import (
    BEGIN_MARKER,
    END_MARKER,
    find_conflicting_definition,
    insert_block,
    remove_block,
    split_at_block,
)
from claude_restarter.install.shells import sources_bashrc

RC_PATH = Path("rc")
NON_UTF_16_BYTES = st.binary(max_size=20).filter(lambda content: content[:2] not in UTF_16_BOMS)


@given(st.none() | NON_UTF_16_BYTES | st.sampled_from([b"", b"\n", b"a\r\n", b"\xef\xbb\xbfa"]))
def test_insert_block_is_idempotent_and_remove_block_restores_bytes(content):
    installed_content = insert_block(content, b"body\n", RC_PATH)
    assert insert_block(insert_block(installed_content, b"older\n", RC_PATH), b"body\n", RC_PATH) == installed_content
    assert BEGIN_MARKER in installed_content.split(b"\n")
    assert remove_block(installed_content, RC_PATH) == content


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["", "$a = 'é続'", "$a = 1\r\n"])
def test_utf_16_profile_keeps_its_encoding(text, encoding):
    old_content = f"\ufeff{text}".encode(encoding)
    new_content = insert_block(old_content, "é\n".encode(), RC_PATH)
    assert new_content.startswith(old_content)
    assert new_content.decode("utf-16").endswith(f"é\n{END_MARKER.decode()}\n")
    assert insert_block(new_content, "é\n".encode(), RC_PATH) == new_content
    assert remove_block(new_content, RC_PATH) == old_content


def test_invalid_utf_16_is_refused():
    with pytest.raises(RestarterError, match="not valid UTF-16 at byte 4"):
        insert_block(b"\xff\xfea\0b", b"body\n", RC_PATH)


def test_remove_block_keeps_newline_before_later_lines():
    assert remove_block(insert_block(b"a", b"body\n", RC_PATH) + b"b\n", RC_PATH) == b"a\nb\n"


def test_duplicate_blocks_are_merged_at_first_position():
    old_block = b"%s\r\nunalias claude\r\n%s\r\n" % (BEGIN_MARKER, END_MARKER)
    expected = b"a\n%s\nnew\n%s\nb\n" % (BEGIN_MARKER, END_MARKER)
    assert insert_block(b"a\n" + old_block + b"b\n" + old_block, b"new\n", RC_PATH) == expected


@pytest.mark.parametrize(
    ("markers", "line_number"),
    [
        ([BEGIN_MARKER], 2),
        ([END_MARKER], 2),
        ([BEGIN_MARKER, BEGIN_MARKER, END_MARKER], 2),
        ([BEGIN_MARKER, END_MARKER, END_MARKER], 4),
    ],
)
def test_unpaired_marker_error_names_line_number(markers, line_number):
    with pytest.raises(RestarterError, match=f"line {line_number} "):
        insert_block(b"\n".join([b"first", *markers]), b"", RC_PATH)


@pytest.mark.parametrize(
    ("before", "after", "has_conflict"),
    [
        (b"alias claude=/opt/claude\n", b"alias claude='claude -c'\n", False),
        (b"", b"alias claude=/opt/claude\n", True),
        (b"alias claude='npx claude-code'\n", b"", False),
        (b"alias claude='docker run claude'\n", b"", True),
        (b"claude() { :; }\n", b"", True),
        (b"Function global:Claude { 1 }\r\n", b"", True),
        (b"claude-x() { :; }\n", b"", False),
        (b"set-alias -Name claude other.exe\r\n", b"", True),
    ],
)
def test_conflicting_definition_is_detected(before, after, has_conflict):
    parts = split_at_block(insert_block(before, b"", RC_PATH) + after, RC_PATH)
    assert bool(find_conflicting_definition(parts, is_fish=False)) is has_conflict


@pytest.mark.parametrize(
    ("profiles", "expected_names"),
    [
        ({}, [".bash_profile", ".bashrc"]),
        ({".profile": "# ~/.bashrc\n"}, [".profile", ".bashrc"]),
        ({".bash_profile": "alias edit='vi ~/.bashrc'\n"}, [".bash_profile", ".bashrc"]),
        ({".bash_profile": ". ~/.bashrc\n"}, [".bashrc"]),
    ],
)
def test_macos_rc_files_include_standalone_login_file(tmp_path, monkeypatch, profiles, expected_names):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, text in profiles.items():
        (tmp_path / name).write_text(text)
    assert [path.name for path in shells.list_rc_files("bash", "darwin")] == expected_names


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("source ~/.bashrc", True),
        ('# it\'s mine\n[ -f "$HOME/.bashrc" ] && . "$HOME/.bashrc" # too', True),
        ('if [ -r ~/.bashrc ]; then\n\t. "${HOME}"/.bashrc\nfi', True),
        ("f() { :; }\n[[ -s ~/.bashrc ]] && { \\. x; . /Users/me/.bashrc; }", True),
        ("echo 'see ~/.bashrc'; cp ~/.bashrc ~/saved; echo source ~/.bashrc", False),
        ("alias again='vi ~/.bashrc; source ~/.bashrc'", False),
        ("again() {\n  source ~/.bashrc\n}", False),
        ("function again { { :; }; . ~/.bashrc; }", False),
        (". ~/.bashrc.local; . /etc/bash.bashrc; . ~/dotfiles/.bashrc", False),
        ("true # ; . ~/.bashrc", False),
    ],
)
def test_sources_bashrc_ignores_mere_mentions(script, expected):
    assert sources_bashrc(script, "/Users/me") is expected
