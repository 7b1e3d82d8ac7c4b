import pytest

from claude_restarter.system.windows import parse_shim, quote_for_cmd
from windows import shims

DIRECTORY = r"C:\José & Ann\npm"


@pytest.mark.parametrize("shim", [shims.NPM_PROGRAM, shims.PNPM_PROGRAM, shims.ONE_LINE])
def test_shim_resolves_to_executable(shim):
    assert parse_shim(shim.replace("\n", "\r\n"), DIRECTORY) == [rf"{DIRECTORY}\package\claude.exe"]


@pytest.mark.parametrize("shim", [shims.NPM_SCRIPT, shims.PNPM_SCRIPT])
def test_shim_resolves_to_interpreter_and_script(shim):
    assert parse_shim(shim, DIRECTORY) == ["node", "--no-warnings", rf"{DIRECTORY}\package\cli.js"]


def test_wrapper_flags_are_preserved():
    assert parse_shim('@claude.exe --tools "Read Grep" %*', DIRECTORY) == ["claude.exe", "--tools", "Read Grep"]


@pytest.mark.parametrize(
    "script",
    [
        "",
        shims.WRAPPER,
        "cd sandbox & claude.exe %*",
        "claude.exe %* --tools Read",
        "claude.exe --settings %STRICT% %*",
        "check.exe %*\nclaude.exe %*",
        "claude.exe %* >log",
        "claude.exe %1",
    ],
)
def test_script_with_other_effects_is_not_bypassed(script):
    assert parse_shim(script, DIRECTORY) is None


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("", '""'),
        ("a & b", '"a & b"'),
        ('say "a & b"', '"say ""a & b"""'),
        ("C:\\a\\", '"C:\\a\\\\"'),
        ('a\\"b', '"a\\\\""b"'),
        ("%OS%", '"%%cd:~,%OS%%cd:~,%"'),
        ("a\nb", None),
    ],
)
def test_argument_is_quoted_for_cmd(argument, expected):
    assert quote_for_cmd([argument]) == expected
