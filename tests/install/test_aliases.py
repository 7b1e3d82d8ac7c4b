"""The user's aliases and startup files, in real shells."""

import re
import shutil
from pathlib import Path

import pytest

SHELL_DIRECTORY = Path(__file__).parents[2] / "shell"
RC_FILES = {"bash": ".bashrc", "zsh": ".zshrc", "fish": ".config/fish/config.fish"}
# A --session-id in the arguments of `claude -p` proves that our function started it.
FAKE_CLAUDE = (
    "import os, sys; print('watched' if '--session-id' in sys.argv else 'plain', os.environ.get('KEY'), sys.argv[-1])"
)


def install_function(sandbox, shell, before="", after=""):
    sandbox.write_executable("claude", FAKE_CLAUDE)
    sandbox.env["SHELL"] = shutil.which(shell)
    rc_path = sandbox.home / RC_FILES[shell]
    rc_path.write_text(f"{rc_path.read_text()}{before}\n")
    sandbox.run_cli("install")
    rc_path.write_text(f"{rc_path.read_text()}{after}\n")


def run_interactively(sandbox, shell, command):
    result = sandbox.run_command(shell, "-i", "-c", command)
    return result.stdout + "".join(
        line for line in result.stderr.splitlines() if "job control" not in line and "process group" not in line
    )


def list_shell_identifiers(pattern):
    code = "\n".join(path.read_text() for path in SHELL_DIRECTORY.glob(pattern) if path.name != "session.sh")
    return sorted(set(re.findall(r"[a-z_]+", code)) - {"claude"})


@pytest.mark.parametrize("shell", ["bash", "zsh"])
@pytest.mark.parametrize("uses_print", [False, True])
def test_aliasing_every_identifier_in_our_code_has_no_effect(sandbox, shell, uses_print):
    names = [*list_shell_identifiers("*.sh"), ".", "[", "[[", "!", "{", ":"]
    aliases = "alias claude='command claude'\n" + "".join(f"\\alias -- '{name}=ALIASED'\n" for name in names)
    install_function(sandbox, shell, aliases)
    if uses_print:
        sandbox.write_file(RC_FILES[shell], f'{aliases}\\eval "$(claude-restarter install --print)"\n')
    assert run_interactively(sandbox, shell, "claude -p hi") == "watched None hi\n"
    assert "ALIASED" in run_interactively(sandbox, shell, "sleep 0")
    assert "is watched in a new" in sandbox.run_cli("doctor").stdout


def test_shadowing_every_fish_command_in_our_code_has_no_effect(sandbox):
    install_function(
        sandbox,
        "fish",
        "".join(f"function {name}; end\n" for name in (".", "echo", "isatty", "sleep", "functions", "source")),
    )
    assert run_interactively(sandbox, "fish", "claude -p hi") == "watched None hi\n"


@pytest.mark.parametrize("shell", RC_FILES)
@pytest.mark.parametrize("command", ["command claude", "~/../bin/claude"])
@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ('KEY="a b"', "a b"),
        ('A=1 KEY="$HOME"/c', "{home}/c"),
        (r"KEY=a\ b", "a b"),
        ('env KEY="a b"', "a b"),
        ('KEY="$(echo "a b")"', "a b"),
    ],
)
def test_alias_with_quoted_variable_is_monitored(sandbox, shell, command, assignment, expected):
    command = command.removeprefix("command ") if assignment.startswith("env") else command
    install_function(sandbox, shell, f"alias claude='{assignment} {command}'")
    assert run_interactively(sandbox, shell, "claude -p hi") == f"watched {expected.format(home=sandbox.home)} hi\n"
    sandbox.run_cli("doctor")


@pytest.mark.parametrize(
    ("shell", "before", "after", "expected"),
    [
        ("bash", "source ~/tools", "", "function or alias of your own"),
        ("zsh", "", "source ~/tools", "function or alias of your own"),
        ("bash", "alias claude='wrapper --profile work'", "", "alias that bypasses"),
        ("fish", "abbr -a claude 'command claude'", "", "abbreviation that bypasses"),
        ("zsh", "alias claude=~/wrapper", "", "alias that bypasses"),
        ("bash", "", "alias claude='command claude'", "alias that bypasses"),
        ("bash", "return", "", "may return before our block"),
        ("zsh", "exec true", "", "runs exec"),
        ("fish", "alias claude=wrapper", "", "function or alias of your own"),
        ("fish", "", "function claude; command claude $argv; end", "function or alias of your own"),
    ],
)
def test_doctor_fails_when_function_is_bypassed(sandbox, shell, before, after, expected):
    sandbox.write_file("tools", 'claude() { command claude "$@"; }\n')
    install_function(sandbox, shell, before, after)
    assert re.search(f"FAIL .*{expected}.*\n +fix: ", sandbox.run_cli("doctor", expected_exit_code=1).stdout)


@pytest.mark.parametrize(
    "before",
    [
        "alias claude='cd ~ && claude --model haiku'",
        "alias claude='claude-restarter exec -- wrapper'",
        'claude() { KEY=1 claude-restarter exec -- claude "$@"; }',
        "[ -t 0 ] || return",
        "echo welcome; alias claude='nice claude'",
    ],
)
@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_doctor_passes_when_claude_is_monitored(sandbox, shell, before):
    install_function(sandbox, shell, before)
    assert "is watched in a new" in sandbox.run_cli("doctor").stdout


@pytest.mark.parametrize("shell", ["bash", "zsh"])
@pytest.mark.parametrize(
    "code", ["command  -- claude", r"\command claude", "cd . && command claude", "true;command claude"]
)
def test_alias_with_any_form_of_command_claude_is_monitored(sandbox, shell, code):
    install_function(sandbox, shell, f"alias claude='{code}'")
    assert run_interactively(sandbox, shell, "claude -p hi") == "watched None hi\n"
    sandbox.run_cli("doctor")


def test_doctor_starts_no_tmux_from_startup_file(sandbox):
    install_function(sandbox, "bash", '[ -n "$TMUX" ] || exec tmux new-session -A -s main')
    assert "is watched in a new" in sandbox.run_cli("doctor").stdout
    assert sandbox.run_command("tmux", "list-sessions").returncode == 1
