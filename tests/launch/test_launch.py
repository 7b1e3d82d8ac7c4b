"""The shell function in real shells and real tmux, with a fake Claude Code that reports how it was started."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import claude_restarter
from claude_restarter.system.commands import get_shell_file
from support.sandbox import SHELL_PROMPT, Sandbox

SHELLS = ["bash", "zsh", "fish"]
RC_FILES = {"bash": ".bashrc", "zsh": ".zshrc", "fish": ".config/fish/config.fish"}
PYTHON_PATH_PATTERN = r"(?<=RESTARTER_PYTHON[= ])[/']\S+"
FAKE_CLAUDE = """\
import json, os, sys
files = [open(path).read() for path in sys.argv if path.startswith(("/dev/fd/", "/proc/self/fd/"))]
report = {"program": sys.argv[0], "args": sys.argv[1:], "cwd": os.getcwd(), "env": dict(os.environ), "files": files}
report |= {"tty": os.ttyname(1) if os.isatty(1) else None, "input": "" if os.isatty(0) else sys.stdin.read()}
json.dump(report, open(os.environ["HOME"] + "/report", "w"))
print("final output", file=sys.stderr)
sys.exit(7)
"""


def run_at_prompt(sandbox, command, shell="bash", terminal=None, **options):
    """Run `command` at a shell prompt. Return the fake Claude Code's report, and the lines of output."""
    terminal = terminal or sandbox.open_terminal(shell, **options)
    (sandbox.home / "report").unlink(missing_ok=True)
    script = sandbox.write_file("line", f"{command}\necho status={'$status' if shell == 'fish' else '$?'}\n")
    terminal.send_line(f"clear; source ~/{script.name}")
    terminal.wait_for_text(f"status=7 {SHELL_PROMPT}")
    report = json.loads((sandbox.home / "report").read_text())
    if isinstance(report, dict) and "tty" in report:
        report["private"] = report.pop("tty") not in (None, terminal.run_tmux("display", "-p", "#{pane_tty}").strip())
    return report, terminal.capture_screen().partition("status=7")[0].splitlines()


@pytest.fixture
def sandbox():
    with Sandbox(home="""it's "my" $(home)""") as new_sandbox:
        new_sandbox.write_executable("claude", FAKE_CLAUDE)
        yield new_sandbox


@pytest.mark.parametrize("in_tmux", [False, True])
@pytest.mark.parametrize("shell", SHELLS)
def test_arguments_cwd_environment_and_exit_code_pass_through(sandbox, shell, in_tmux):
    sandbox.run_cli("install", "--shell", shell)
    sandbox.env |= {"SECRET": "made-up\nsecret;", "odd.name": "1"}
    (sandbox.home / "prompt").write_bytes(b"\xff\xe9 #{pane_id} " + b"x" * 100_000 + b";")
    (sandbox.project / "a #(b); c").mkdir()
    prompt = "(cat ~/prompt)" if shell == "fish" else '"$(cat ~/prompt)"'
    terminal = sandbox.open_terminal(shell, in_tmux=in_tmux)
    terminal.send_line("cd a*")
    plain_report, _ = run_at_prompt(sandbox, f"command claude '' ';' {prompt}", shell, terminal)
    wrapped_report, output_lines = run_at_prompt(sandbox, f"claude '' ';' {prompt}", shell, terminal)
    assert output_lines == ["final output"]
    wrapped_report["env"].pop("FORCE_HYPERLINK", None)
    assert wrapped_report == plain_report | {"private": not in_tmux}
    sandbox.wait_until(lambda: len(sandbox.find_processes()) == 2)  # The terminal and its shell.
    assert (sandbox.read_records(), list(sandbox.root.glob("claude-restarter-*"))) == ([], [])


def test_c_locale_is_preserved(installed_sandbox):
    del installed_sandbox.env["LANG"]
    installed_sandbox.write_executable(
        "claude", '#!/bin/sh\necho "{\\"locale\\": \\"${LC_CTYPE-unset}\\"}" >~/report; exit 7\n'
    )
    assert run_at_prompt(installed_sandbox, "claude")[0] == {"locale": "unset"}


def test_stdin_stderr_and_process_substitutions_are_inherited(installed_sandbox):
    report, output_lines = run_at_prompt(
        installed_sandbox, "echo piped | claude --mcp-config <(echo one) <(echo two) 2>~/errors"
    )
    assert (report["private"], report["files"], output_lines) == (True, ["one\n", "two\n"], [])
    assert report["input"] == "piped\n"
    assert (installed_sandbox.home / "errors").read_text() == "final output\n"


def test_extra_descriptor_is_inherited_by_script_without_shebang(installed_sandbox):
    (installed_sandbox.bin_directory / "claude").write_text("cat <&3 >~/report; exit 7\n")
    assert run_at_prompt(installed_sandbox, "claude 3< <(echo 42)")[0] == 42


@pytest.mark.parametrize("shell", SHELLS)
def test_job_stops_again_after_bg_and_exits_on_sigterm(sandbox, shell):
    sandbox.run_cli("install", "--shell", shell)
    sandbox.write_executable(
        "claude", "import os, signal, time\nos.kill(0, signal.SIGTSTP)\nopen('continued', 'w')\ntime.sleep(99)"
    )
    terminal = sandbox.open_terminal(shell)
    terminal.send_line("claude")
    sandbox.wait_until(lambda: terminal.capture_screen().count(SHELL_PROMPT) == 2)
    terminal.send_line("bg")
    terminal.send_line("expr 6000 + 42")
    terminal.wait_for_text("6042")
    assert not (sandbox.project / "continued").exists()
    process_group_id = os.getpgid(
        sandbox.find_processes(lambda process: process.status() == "stopped" and process.name() == "sh")[0].pid
    )
    for signal_number in (signal.SIGTERM, signal.SIGCONT):
        os.killpg(process_group_id, signal_number)
    sandbox.wait_until(lambda: len(sandbox.find_processes()) == 2)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_termination_by_signal_sets_exit_code(installed_sandbox, signal_number):
    installed_sandbox.write_executable("claude", f"#!/bin/sh\necho final output; kill -{signal_number} $$\n")
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude; echo status=$?")
    terminal.wait_for_text(f"status={128 + signal_number}")
    assert terminal.has_text("final output")


@pytest.mark.parametrize(
    ("shell", "definition"),
    [
        ("bash", "alias claude='. ~/.claude/env && claude --add-dir ~/.claude'"),
        ("fish", "function claude\n. ~/.claude/env\ncommand claude --add-dir \\\n  ~/.claude $argv\nend"),
        ("fish", "function claude; . ~/.claude/env; command claude --add-dir ~/.claude $argv; end"),
        ("fish", "function claude\n. ~/.claude/env\ntrue 'a;' && command claude --add-dir ~/.claude $argv\nend"),
    ],
)
def test_other_paths_in_alias_are_preserved(sandbox, shell, definition):
    sandbox.write_file(".claude/env", "export KEY=value\n")
    rc_path = sandbox.home / RC_FILES[shell]
    rc_path.write_text(f"{rc_path.read_text()}{definition}\n")
    sandbox.run_cli("install", "--shell", shell)
    report, _ = run_at_prompt(sandbox, "claude", shell)
    assert (report["args"], report["env"]["KEY"]) == (["--add-dir", f"{sandbox.home}/.claude"], "value")
    assert report["private"]


def test_non_conversation_command_runs_unwrapped(installed_sandbox):
    terminal = installed_sandbox.open_terminal()
    commands = ["claude mcp list", "claude --version", "claude --bg x", "claude >/dev/null"]
    for command in [*commands, "CLAUDECODE=1 claude", "claude -p --input-format stream-json"]:
        report, output_lines = run_at_prompt(installed_sandbox, command, terminal=terminal)
        assert (report["private"], "--session-id" in report["args"], output_lines) == (False, False, ["final output"])


def test_inherited_tmux_variable_is_ignored(installed_sandbox):
    other_terminal = installed_sandbox.open_terminal(in_tmux=True)
    report, _ = run_at_prompt(installed_sandbox, f"TMUX={other_terminal.socket},1,0 TMUX_PANE=%0 claude")
    assert (report["private"], report["env"]["TMUX"]) == (True, f"{other_terminal.socket},1,0")


def replace_in_function_file(sandbox, pattern, replacement, shell="bash"):
    function_path = sandbox.home / f".claude-restarter/claude.{shell}"
    text, count = re.subn(pattern, str(replacement), function_path.read_text())
    assert count == 1
    function_path.write_text(text)


def replace_state_directory_with_file(sandbox):
    state_directory = sandbox.find_state_files("claude")[0].parent
    subprocess.run(["rm", "-r", state_directory], check=True)
    state_directory.write_text("")


def remove_tmux_from_path(sandbox):
    (sandbox.root / "minimal-bin").mkdir()
    (sandbox.root / "minimal-bin/claude").symlink_to(sandbox.bin_directory / "claude")
    return f"PATH={sandbox.root}/minimal-bin "


def install_outdated_tmux(sandbox):
    sandbox.write_executable(
        "tmux", "#!/bin/sh\necho 'unknown option -- T' >&2; echo usage >&2; exit 1\n", sandbox.root / "old"
    )
    return f"PATH={sandbox.root}/old:$PATH "


def install_hanging_tmux(sandbox):
    sandbox.write_executable("tmux", "#!/bin/sh\nexec sleep 300\n", sandbox.root / "hanging")
    return f"PATH={sandbox.root}/hanging:$PATH "


MISSING_FUNCTION_FILE = "function file is missing"
# Each function injects its fault into a sandbox, and may return a prefix for the command line.
FAULTS = {
    "tmux is missing": remove_tmux_from_path,
    "tmux is too old": install_outdated_tmux,
    "tmux hangs": install_hanging_tmux,
    "dumb terminal": lambda sandbox: "TERM=dumb ",
    "tmux is too old, in an editor": lambda sandbox: f"TERM_PROGRAM=vscode {install_outdated_tmux(sandbox)}",
    "dumb terminal, in an editor": lambda sandbox: "TERM_PROGRAM=vscode TERM=dumb ",
    MISSING_FUNCTION_FILE: lambda sandbox: (sandbox.home / ".claude-restarter/claude.bash").unlink(),
    "state directory is unwritable": replace_state_directory_with_file,
    "Python is missing": lambda sandbox: replace_in_function_file(sandbox, PYTHON_PATH_PATTERN, "/no/such/python"),
    "Python fails": lambda sandbox: replace_in_function_file(
        sandbox, PYTHON_PATH_PATTERN, str(sandbox.write_executable("python", "#!/bin/sh\nexit 1\n"))
    ),
    "package is broken": lambda sandbox: replace_in_function_file(
        sandbox, "claude_restarter.launch", "claude_restarter.gone"
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_plain_claude_starts_after_any_fault(installed_sandbox, fault):
    installed_sandbox.run_cli("install", "--no-plugin")
    prefix = FAULTS[fault](installed_sandbox) or ""
    terminal = installed_sandbox.open_terminal(columns=200)
    report, (warning, *other_lines) = run_at_prompt(installed_sandbox, f"{prefix}claude task", terminal=terminal)
    assert (report["args"], report["private"], other_lines) == (["task"], False, ["final output"])
    assert warning.startswith("claude-restarter: ") and "not watched" in warning
    assert list(installed_sandbox.root.glob("claude-restarter-*")) == []
    installed_sandbox.wait_until(
        lambda: len(installed_sandbox.find_processes(lambda process: process.name().startswith("tmux"))) == 1
    )


@pytest.mark.parametrize("fault", [name for name in FAULTS if "tmux" in name or "dumb" in name])
def test_tmux_fault_warns_that_only_plugin_monitors(installed_sandbox, fault):
    report, (warning, *other_lines) = run_at_prompt(
        installed_sandbox, f"{FAULTS[fault](installed_sandbox)}claude task", columns=200
    )
    assert (report["args"], other_lines, "only the plugin" in warning) == (["task"], ["final output"], True)


@pytest.mark.parametrize("fault", ["tmux is missing", "Python is missing", "package is broken", MISSING_FUNCTION_FILE])
def test_warning_is_shown_before_claude_starts(installed_sandbox, fault):
    installed_sandbox.run_cli("install", "--no-plugin")
    prefix = FAULTS[fault](installed_sandbox) or ""
    terminal = installed_sandbox.open_terminal()
    terminal.send_line(f"{prefix}claude")
    terminal.wait_for_text("not watched")
    time.sleep(0.5)
    assert not (installed_sandbox.home / "report").exists()
    terminal.wait_for_text("final output")


@pytest.mark.parametrize("shell", SHELLS)
def test_missing_function_file_warns_until_reinstall(sandbox, shell):
    sandbox.run_cli("install", "--shell", shell)
    (sandbox.home / f".claude-restarter/claude.{shell}").unlink()
    terminal = sandbox.open_terminal(shell, columns=200)
    report, (warning, _) = run_at_prompt(sandbox, "claude 'a b'", shell, terminal)
    assert (report["args"], report["private"], "not watched" in warning) == (["a b"], False, True)
    sandbox.run_cli("install", "--shell", shell)
    assert run_at_prompt(sandbox, f"source ~/{RC_FILES[shell]}; claude", shell, terminal)[0]["private"]


@pytest.mark.parametrize("shell", SHELLS)
def test_missing_function_file_warns_and_keeps_alias(sandbox, shell):
    rc_path = sandbox.home / RC_FILES[shell]
    rc_path.write_text(f"{rc_path.read_text()}alias claude='{sandbox.bin_directory}/claude -c'\n")
    sandbox.run_cli("install", "--shell", shell)
    (sandbox.home / f".claude-restarter/claude.{shell}").unlink()
    terminal = sandbox.open_terminal(shell)
    assert terminal.has_text("not watched")
    assert run_at_prompt(sandbox, "claude", shell, terminal)[0]["args"] == ["-c"]


def test_background_job_warns_that_it_is_unmonitored(installed_sandbox):
    report, output_lines = run_at_prompt(installed_sandbox, "claude & wait $!", columns=200)
    assert not report["private"] and any("not watched" in line for line in output_lines)


def test_monitor_startup_failure_is_shown_over_screen(installed_sandbox):
    installed_sandbox.write_executable(
        "claude", "import time\nwhile True: print('\\x1b[2J', flush=True); time.sleep(0.1)"
    )
    package = shutil.copytree(
        Path(claude_restarter.__file__).parent, installed_sandbox.root / "broken/claude_restarter"
    )
    shutil.copytree(Path(get_shell_file("")), package / "shell", dirs_exist_ok=True)
    (package / "backends/pane.py").write_text("import missing_package")
    replace_in_function_file(installed_sandbox, r"\S+(?= \"\$HOME\"\S* ?.*\"\$@\" && return)", package.parent)
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude")
    terminal.wait_for_text("not watched")


def test_open_terminal_starts_plain_claude_after_uninstall(installed_sandbox):
    terminal = installed_sandbox.open_terminal()
    installed_sandbox.run_cli("uninstall")
    report, output_lines = run_at_prompt(installed_sandbox, "claude", terminal=terminal)
    assert (report["private"], output_lines) == (False, ["final output"])
    assert run_at_prompt(installed_sandbox, "claude -p task", terminal=terminal)[0]["args"] == ["-p", "task"]
    installed_sandbox.run_cli("install")
    assert run_at_prompt(installed_sandbox, "claude", terminal=terminal)[0]["private"]


@pytest.mark.parametrize("shell", SHELLS)
def test_open_terminal_prints_no_warning_after_uninstall_and_package_removal(sandbox, shell):
    sandbox.env["SHELL"] = shell
    packages_directory = sandbox.install_package_copy()
    terminal = sandbox.open_terminal(shell)
    sandbox.run_cli("uninstall")
    shutil.rmtree(packages_directory)
    assert run_at_prompt(sandbox, "claude", shell, terminal)[1] == ["final output"]


def test_module_beside_removed_package_cannot_block_launch(sandbox):
    packages_directory = sandbox.install_package_copy()
    shutil.rmtree(packages_directory / "claude_restarter")
    (packages_directory / "enum.py").write_text("raise RuntimeError")
    assert run_at_prompt(sandbox, "claude")[0]["args"] == []


def test_strings_and_comments_in_fish_function_are_not_rewritten(sandbox):
    lines = [
        "# it's; command claude",
        r"""echo a \; command claude "b \" ; command claude c" 'd""",
        "command claude e' >~/output",
        "false; and command claude wrong; or command claude $argv",
    ]
    rc_path = sandbox.home / RC_FILES["fish"]
    rc_path.write_text("\n".join([rc_path.read_text(), "function claude", *lines, "end\n"]))
    sandbox.run_cli("install", "--shell", "fish")
    report, _ = run_at_prompt(sandbox, "claude right", "fish")
    assert (report["args"], report["private"]) == (["right"], True)
    assert (sandbox.home / "output").read_text() == 'a ; command claude b " ; command claude c d\ncommand claude e\n'


@pytest.mark.parametrize(
    "line",
    [
        "while not command claude $argv; return 7; end",
        "begin command claude $argv; end",
        "set output (command claude -p $argv)",
    ],
)
def test_fish_function_is_monitored_in_any_command_position(sandbox, line):
    rc_path = sandbox.home / RC_FILES["fish"]
    rc_path.write_text(f"{rc_path.read_text()}function claude\n{line}\nend\n")
    sandbox.run_cli("install", "--shell", "fish")
    report, _ = run_at_prompt(sandbox, "claude task", "fish")
    assert report["private"] or "--session-id" in report["args"]


def test_terminal_without_terminfo_entry_is_monitored_and_keeps_term(installed_sandbox):
    report, output_lines = run_at_prompt(installed_sandbox, "TERM=no-such-terminal claude")
    assert (report["private"], report["env"]["TERM"], output_lines) == (True, "no-such-terminal", ["final output"])


@pytest.mark.parametrize("shell", SHELLS)
def test_disable_skips_python_and_needs_no_shell_reload(sandbox, shell):
    sandbox.run_cli("install", "--shell", shell)
    spy = sandbox.write_executable("python", f'#!/bin/sh\ntouch ~/python-ran\nexec {sys.executable} "$@"\n')
    replace_in_function_file(sandbox, PYTHON_PATH_PATTERN, spy, shell)
    terminal = sandbox.open_terminal(shell)
    sandbox.run_cli("disable")
    assert run_at_prompt(sandbox, "claude", shell, terminal)[1] == ["final output"]
    assert not (sandbox.home / "python-ran").exists()
    sandbox.run_cli("enable")
    assert run_at_prompt(sandbox, "claude", shell, terminal)[0]["private"]


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    "program", ["claude", "command claude", "~/'off path'/claude", "KEY=value ~/'off path'/claude"]
)
def test_alias_keeps_its_program_and_flags(sandbox, shell, program):
    off_path_executable = sandbox.write_executable("claude", FAKE_CLAUDE, sandbox.home / "off path")
    rc_path = sandbox.home / RC_FILES[shell]
    rc_path.write_text(f"""{rc_path.read_text()}alias claude="{program} --model 'a b'"\n""")
    sandbox.run_cli("install", "--shell", shell)
    report, _ = run_at_prompt(sandbox, f"source ~/{RC_FILES[shell]}\neval claude task", shell)
    assert report["args"] == ["--model", "a b", "task"]
    assert report["program"] == str(off_path_executable if "/" in program else sandbox.bin_directory / "claude")
    assert (report["private"], "KEY" in report["env"]) == (True, "=" in program)


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_function_changes_no_other_shell_state_under_set_eu(sandbox, shell):
    block = sandbox.write_file("block", sandbox.run_cli("install", "--print", "--shell", shell).stdout)
    names_command = (
        "compgen -v; compgen -A function" if shell == "bash" else "print -l ${(ko)parameters} ${(ko)functions}"
    )
    script = f"""set -eu; state() {{ {names_command}; set +o; trap; }}; state >/dev/null; true | true; state >before
        . {shlex.quote(str(block))}; claude --version || echo "status $?"; claude || echo "status $?"; state >after"""
    assert sandbox.run_command(shell, "-c", script).stdout == "status 7\nstatus 7\n"
    before, after = ({*(sandbox.project / name).read_text().splitlines()} for name in ("before", "after"))
    assert before ^ after == {"claude"}


def test_launch_imports_no_dependency_and_no_slow_module():
    modules = "launch.terminal", "launch.private_server", "backends.headless.child"
    imports = ", ".join(f"claude_restarter.{name}" for name in modules)
    code = f"import sys; sys.path.append(sys.argv[1]); import {imports}; print(*sys.modules)"
    packages_directory = Path(claude_restarter.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-ESP", "-c", code, packages_directory], text=True, env={})
    assert set(output.split()) & {"msgspec", "psutil", "filelock", "typing", "re", "pathlib", "subprocess"} == set()


def test_endless_binary_stdin_is_forwarded_and_replayed(installed_sandbox):
    installed_sandbox.write_executable(
        "claude",
        "import hashlib, os, sys\n"
        "digest = hashlib.sha256(sys.stdin.buffer.read(5_000_000)).hexdigest()\n"
        "is_retry = os.path.exists('first')\n"
        "open('retry' if is_retry else 'first', 'w').write(digest)\n"
        "print('done' if is_retry else 'Usage limit reached · resets in 1s')\n"
        "sys.exit(not is_retry)\n",
    )
    with open("/dev/urandom", "rb") as endless_input:
        result = installed_sandbox.run_command(
            *installed_sandbox.build_shell_command("claude -p --no-session-persistence"), stdin=endless_input
        )
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert (installed_sandbox.project / "first").read_text() == (installed_sandbox.project / "retry").read_text()


def test_closed_stdout_pipe_ends_run(installed_sandbox):
    installed_sandbox.write_executable("claude", f"#!/bin/sh\nexec yes {os.devnull}\n")
    result = installed_sandbox.run_command(
        *installed_sandbox.build_shell_command("claude -p x --output-format stream-json | head -n 1")
    )
    assert (result.stdout, result.stderr) == (f"{os.devnull}\n", "")


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("launcher", ["env KEY=made-up", "env -u OTHER KEY=made-up", "KEY=made-up nice"])
def test_alias_with_launcher_is_monitored(sandbox, shell, launcher):
    sandbox.write_executable("claude", f"import time; time.sleep(2)\n{FAKE_CLAUDE}")
    rc_path = sandbox.home / RC_FILES[shell]
    rc_path.write_text(f"{rc_path.read_text()}alias claude='{launcher} claude --model haiku'\n")
    assert sandbox.run_cli("install", "--shell", shell).stderr == ""
    terminal = sandbox.open_terminal(shell, in_tmux=True)
    terminal.send_line(f"source ~/{RC_FILES[shell]}")
    terminal.send_line("claude task")
    (monitor,) = sandbox.wait_until(sandbox.find_monitors)
    assert "-u" in launcher or "made-up" not in " ".join(monitor.cmdline())
    terminal.wait_for_text("final output")
    report = json.loads((sandbox.home / "report").read_text())
    assert (report["args"], report["env"]["KEY"]) == (["--model", "haiku", "task"], "made-up")


def test_started_print_command_is_not_repeated_if_package_is_broken(sandbox):
    package_directory = sandbox.install_package_copy()
    (package_directory / "claude_restarter/launch/headless.py").write_text("import missing_package")
    sandbox.write_executable("claude", '#!/bin/sh\necho started >>"$HOME/starts"; echo answer; exit 7\n')
    result = sandbox.run_shell("claude -p task")
    assert (result.returncode, result.stdout, "not watched" in result.stderr) == (7, "answer\n", True)
    assert (sandbox.home / "starts").read_text() == "started\n"
