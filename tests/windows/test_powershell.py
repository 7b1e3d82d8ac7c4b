import json
import sys

import pytest

from claude_restarter.config import Config
from claude_restarter.install.shells import quote_powershell
from claude_restarter.system.commands import SITE_DIRECTORY, get_shell_file
from windows import shims
from windows.sandbox import PWSH_EXECUTABLE, TASK, send_ctrl_c, wait_for_exit

# Replaces Claude Code in tests that check only the arguments, stdin and the exit code.
FAKE_CLAUDE = """
import json, os, sys
print(json.dumps([sys.argv[1:], sys.stdin.buffer.read().decode()]))
sys.exit(int(os.environ.get("STATUS", 0)))
"""
ARGUMENT_LISTS = [
    "-p -- --text",
    "-p 'two\nlines' --tools a,b -- x,y -- z",
    "-p `\n  --verbose `\n  -- -x",
    "-p '' 'a \"b\"' 'c\\' 007 1.10 1kb 0x10 $null $true",
    "-p $items -- @items last",
    "-p @items @none @one -- -x",
    "-p --settings=a.json -x:y -- -x:y",
    "-p '--' x",
    "--version -- a,b",
    "",
]


@pytest.fixture
def echo_sandbox(installed_sandbox):
    (installed_sandbox.bin_directory / "echo.py").write_text(FAKE_CLAUDE)
    (installed_sandbox.bin_directory / "claude.cmd").write_text(f'@"{sys.executable}" "%~dp0echo.py" %*', "oem")
    return installed_sandbox


def replace_in_function(sandbox, old, new):
    code = sandbox.function_file.read_text("utf-8-sig")
    assert old in code
    sandbox.function_file.write_text(code.replace(old, new), "utf-8-sig")


def parse_user_arguments(line):
    arguments = json.loads(line)[0]
    return arguments[2:] if arguments[:1] == ["--session-id"] else arguments


@pytest.mark.parametrize("shim_name", [None, "NPM_PROGRAM"])
def test_headless_run_is_resumed_and_output_can_be_redirected(installed_sandbox, shim_name):
    if shim_name:
        installed_sandbox.install_shim(getattr(shims, shim_name))
        for name in ("claude", "claude.ps1"):  # npm writes these too.
            (installed_sandbox.bin_directory / name).write_text("exit 9")
    installed_sandbox.api.response_text = "Fertig: café 続"
    installed_sandbox.api.set_usage_limit(2)
    assert installed_sandbox.run_powershell(f"claude -p {quote_powershell(TASK)} >answer.txt; $?; $LASTEXITCODE") == [
        "True",
        "0",
    ]
    assert installed_sandbox.list_answered_prompts() == [[TASK, Config().retry_message]]
    assert (installed_sandbox.project / "answer.txt").read_text("utf-8").strip() == "Fertig: café 続"


def test_function_passes_same_arguments_as_native_call(echo_sandbox):
    program = f"& {quote_powershell(sys.executable)} {quote_powershell(str(echo_sandbox.bin_directory / 'echo.py'))}"
    script = "".join(
        f"{program} {argument_list}\n$null = 1; claude {argument_list}\n" for argument_list in ARGUMENT_LISTS
    )
    output = echo_sandbox.run_powershell(
        f"Set-StrictMode -Version Latest\n$items = 'a', 'b c'; $none = @(); $one = 'd', 'e'\n{script}"
    )
    arguments = list(map(parse_user_arguments, output))
    assert dict(zip(ARGUMENT_LISTS, arguments[1::2], strict=True)) == dict(
        zip(ARGUMENT_LISTS, arguments[::2], strict=True)
    )


@pytest.mark.parametrize(
    "script",
    [
        "function ask { claude -p @args -- -x }; ask a b",
        "Set-Alias c claude; 'in' |\n  c -p a b -- -x | ForEach-Object { $_ }",
        "Invoke-Expression 'claude -p a b -- -x'",
        "$output = & claude -p a $('b') -- -x; $output",
    ],
)
def test_arguments_survive_any_invocation_style(echo_sandbox, script):
    (output,) = echo_sandbox.run_powershell(script)
    assert parse_user_arguments(output) == ["-p", "a", "b", "--", "-x"]


def test_constrained_language_mode_starts_plain_claude(echo_sandbox):
    restrict_script = "Remove-Item Function:claude; $ExecutionContext.SessionState.LanguageMode = 'ConstrainedLanguage'"
    warning, output = echo_sandbox.run_powershell(
        f"{restrict_script}; . {quote_powershell(str(echo_sandbox.function_file))}; claude -p x"
    )
    assert ("not watched" in warning, json.loads(output)[0]) == (True, ["-p", "x"])


def test_piped_text_arrives_and_shell_state_is_restored(echo_sandbox):
    print_state = "$OutputEncoding.CodePage, [Console]::OutputEncoding.CodePage, @(Get-ChildItem Env:).Count -join ' '"
    before, output, after = echo_sandbox.run_powershell(
        f"$global:OutputEncoding = [Text.Encoding]::ASCII; {print_state}; 'café', '続' | claude -p; {print_state}"
    )
    assert json.loads(output)[1].split() == ["café", "続"]
    assert before == after


def test_environment_variable_names_keep_their_case(echo_sandbox):
    (echo_sandbox.bin_directory / "echo.py").write_text("import nt; print(*nt.environ)")
    names = echo_sandbox.run_powershell("$env:my_Name = 1; claude -p x")[0].split()
    assert "my_Name" in names
    assert "CLAUDE_RESTARTER_WORDS" not in names


@pytest.mark.parametrize("arguments", ["-p x", "update"])
def test_exit_code_is_propagated(echo_sandbox, arguments):
    output = echo_sandbox.run_powershell(
        f"$ErrorActionPreference = 'Stop'; $env:STATUS = 7; $null = claude {arguments}; $?; $LASTEXITCODE\n"
        f"claude {arguments} >$null && 'continued' || 'stopped'; "
        f"$env:STATUS = 0; claude {arguments} >$null && 'continued'"
    )
    assert output == ["False", "7", "stopped", "continued"]


@pytest.mark.parametrize("fault", ["no Python", "not a program", "Python fails", "no package", "broken package"])
def test_plain_claude_starts_once_after_any_fault(echo_sandbox, fault):
    (echo_sandbox.home / "text.exe").write_text("no program")
    (echo_sandbox.home / "fails.cmd").write_text("@exit /b 103")
    replace_in_function(
        echo_sandbox,
        *{
            "no Python": (quote_powershell(sys.executable), "'gone.exe'"),
            "not a program": (quote_powershell(sys.executable), quote_powershell(str(echo_sandbox.home / "text.exe"))),
            "Python fails": (quote_powershell(sys.executable), quote_powershell(str(echo_sandbox.home / "fails.cmd"))),
            "no package": (quote_powershell(SITE_DIRECTORY), "'gone'"),
            "broken package": ("claude_restarter.launch", "claude_restarter.gone"),
        }[fault],
    )
    warning, output, exit_code = echo_sandbox.run_powershell(
        "Set-StrictMode -Version Latest; 'in' | claude -p x; $LASTEXITCODE"
    )
    assert "not watched" in warning
    assert (json.loads(output), exit_code) == ([["-p", "x"], "in\r\n"], "0")


@pytest.mark.parametrize("command", ["disable", "uninstall"])
def test_plain_claude_starts_after_disable_or_uninstall(echo_sandbox, command):
    (output,) = echo_sandbox.run_powershell(
        f"$null = & {quote_powershell(sys.executable)} -m claude_restarter {command}; claude -p x"
    )
    assert json.loads(output)[0] == ["-p", "x"]


def test_sourcing_profile_twice_wraps_once(echo_sandbox):
    (output,) = echo_sandbox.run_powershell(f". {quote_powershell(str(echo_sandbox.profile_file))}; claude -p x")
    assert json.loads(output)[0].count("--session-id") == 1


def test_user_function_is_preserved(installed_sandbox):
    installed_sandbox.profile_file.write_bytes(
        b"function claude { 'mine' }\r\n" + installed_sandbox.profile_file.read_bytes()
    )
    assert installed_sandbox.run_powershell("claude -p x") == ["mine"]


def test_user_script_is_not_bypassed(installed_sandbox):
    (installed_sandbox.bin_directory / "claude.ps1").write_text('"mine: $args"')
    warning, output = installed_sandbox.run_powershell("claude -p x")
    assert ("not watched" in warning, output) == (True, "mine: -p x")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "utf-8"])
def test_profile_keeps_working_and_uninstall_restores_bytes(sandbox, encoding):
    original = "$mine = 'café'\r\n# no line break follows".encode(encoding)
    sandbox.profile_file.write_bytes(original)
    sandbox.run_cli("install")
    assert "up to date" in sandbox.run_cli("install")
    assert sandbox.run_powershell("$mine -eq 'café'; (Get-Command claude).CommandType") == ["True", "Function"]
    sandbox.run_cli("uninstall")
    assert sandbox.profile_file.read_bytes() == original


def test_printed_function_needs_no_function_file(sandbox):
    sandbox.profile_file.write_text(sandbox.run_cli("install", "--print"), "utf-8-sig")
    sandbox.api.set_usage_limit(1)
    assert sandbox.run_powershell("claude -p task") == ["All done."]


def test_ctrl_c_while_waiting_prevents_resume(installed_sandbox):
    installed_sandbox.api.set_usage_limit(3600)
    shell = installed_sandbox.start_powershell("claude -p task")
    installed_sandbox.wait_for_state("waiting")
    send_ctrl_c(shell)
    shell.communicate(timeout=60)
    installed_sandbox.wait_for_state("interrupted")
    assert len(installed_sandbox.api.messages) == 1


def test_scripts_use_only_powershell_5_syntax(installed_sandbox):
    newer_tokens = "'QuestionQuestion', 'QuestionQuestionEquals', 'QuestionDot', 'QuestionLBracket', 'QuestionMark'"
    check_script = f"""
        $tokens = $errors = $null
        $null = [Management.Automation.Language.Parser]::ParseFile($env:FILE, [ref]$tokens, [ref]$errors)
        $errors.Count + @($tokens | Where-Object {{ "$($_.Kind)" -in {newer_tokens}, 'AndAnd', 'OrOr' }}).Count
    """
    for path in (installed_sandbox.function_file, installed_sandbox.profile_file, get_shell_file("toast.ps1")):
        assert (
            wait_for_exit(
                installed_sandbox.start_process(PWSH_EXECUTABLE, "-NoProfile", "-Command", check_script, FILE=str(path))
            )[0].strip()
            == "0"
        )
