"""An isolated test environment: a temporary home, explicit variables, private tmux sockets and a mock API."""

import importlib.util
import json
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

import claude_restarter
from claude_restarter.claude.runtime import MIN_MOD_VERSION
from support.api import MockApi

TASK = "migrate the billing tables"
SHELL_PROMPT = "ready>"
DEFAULT_CONFIG = {"marginSeconds": 1, "pollIntervalSeconds": 1, "notifications": False, "keepAwake": False}
MONITOR_MODULE = "claude_restarter.launch.monitor"
LINKED_PROGRAMS = ("tmux", "bash", "zsh", "fish")


def find_claude_executable():
    """Return `$CLAUDE_UNDER_TEST`, or else the Claude Code executable in the `claude-agent-sdk` wheel."""
    if path := os.environ.get("CLAUDE_UNDER_TEST"):
        return Path(path)
    return Path(importlib.util.find_spec("claude_agent_sdk").origin).parent / "_bundled" / "claude"


def find_oldest_mod_claude():
    """Return the oldest Claude Code that loads the mod, which `dev.py test` installs."""
    version = ".".join(map(str, MIN_MOD_VERSION))
    return next(Path(__file__).parents[2].glob(f".venv/claude/*/{version}/node_modules/@anthropic-ai/*/claude"))


def wait_until(predicate, timeout_seconds=60, get_diagnostics=lambda: ""):
    """Poll `predicate` and return its first truthy result.

    Fail after `timeout_seconds`, with the result of `get_diagnostics` in the message.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        started_at = time.monotonic()
        if result := predicate():
            return result
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s\n{get_diagnostics()}"
        time.sleep(min(0.1 + 2 * (time.monotonic() - started_at), 1))  # A costly predicate would starve the product.


class Sandbox:
    """A context manager that kills its processes and deletes its files on exit. `home` names the home directory."""

    def __init__(self, home="home"):
        # The root is short because Unix socket paths have a length limit.
        self.root = Path(tempfile.mkdtemp(prefix="cr", dir="/tmp")).resolve()
        self.home, self.bin_directory = self.root / home, self.root / "bin"
        self.project = self.home / "project"
        self.project.mkdir(parents=True)
        self.bin_directory.mkdir()
        for program in filter(None, map(shutil.which, LINKED_PROGRAMS)):
            (self.bin_directory / Path(program).name).symlink_to(program)
        (self.bin_directory / "claude").symlink_to(find_claude_executable())
        (self.bin_directory / "claude-restarter").symlink_to(Path(sys.executable).with_name("claude-restarter"))
        self.api = MockApi()
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{self.bin_directory}:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "TERM": "xterm-256color",
            "LANG": "C.UTF-8",
            "TZ": "Europe/Dublin",
            **dict.fromkeys(["TMPDIR", "TMUX_TMPDIR", "XDG_RUNTIME_DIR"], str(self.root)),
            "ANTHROPIC_BASE_URL": self.api.url,
            "CLAUDE_CODE_OAUTH_TOKEN": "made-up-token",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
            "DISABLE_INSTALLATION_CHECKS": "1",
            "CLAUDE_CODE_MAX_RETRIES": "0",
        }
        projects = {str(self.project): {"hasTrustDialogAccepted": True}}
        self.write_file(
            ".claude.json", json.dumps({"hasCompletedOnboarding": True, "theme": "dark", "projects": projects})
        )
        self.write_file(".bashrc", f"PS1='{SHELL_PROMPT} '\n")
        self.write_file(".zshrc", f"PS1='{SHELL_PROMPT} '\n")
        self.write_file(".config/fish/config.fish", f"function fish_prompt; echo '{SHELL_PROMPT} '; end\n")
        # Without this directory, fish spends a minute generating completions.
        (self.home / ".local/share/fish/generated_completions").mkdir(parents=True)
        self.write_claude_settings()
        self.write_config()
        self._terminal_count = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_processes()
        self.api.shutdown()
        self.api.server_close()
        shutil.rmtree(self.root, ignore_errors=True)

    def write_file(self, relative_path, content):
        """Write `content` (text or bytes) to `relative_path` under the home directory, and return the full path."""
        path = self.home / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def write_executable(self, name, source, directory=None):
        """Write the script `source` to `directory` (default: on PATH), and return its path.

        `source` is run as Python unless it starts with a shebang.
        """
        path = (directory or self.bin_directory) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(source if source.startswith("#!") else f"#!{sys.executable} -I\n{source}")
        path.chmod(0o755)
        return path

    def create_trusted_directory(self, name):
        """Create the directory `name` under the home directory, have Claude Code trust it, and return its path."""
        directory, state = self.home / name, json.loads((self.home / ".claude.json").read_text())
        directory.mkdir()
        state["projects"][str(directory)] = {"hasTrustDialogAccepted": True}
        self.write_file(".claude.json", json.dumps(state))
        return directory

    def hide_program(self, name):
        """Set PATH to links to all of its programs but `name`."""
        for path in (*Path("/usr/bin").iterdir(), *Path("/bin").iterdir()):
            with suppress(FileExistsError):
                (self.bin_directory / path.name).symlink_to(path)
        (self.bin_directory / name).unlink()
        self.env["PATH"] = str(self.bin_directory)

    def write_claude_settings(self, **settings):
        """Replace Claude Code's user settings. Auto-continue is off unless `settings` enables it."""
        self.write_file(".claude/settings.json", json.dumps({"autoContinueAtUsageLimit": False} | settings))

    def write_config(self, **config):
        """Replace the product's config file with `DEFAULT_CONFIG`, overridden by `config`."""
        self.write_file(".claude-restarter.json", json.dumps(DEFAULT_CONFIG | config))

    def start_process(self, *command, **options):
        """Start `command` in the project directory and a new session. `options` override the `Popen` arguments."""
        stream_options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        return subprocess.Popen(
            command, **{"env": self.env, "cwd": self.project, "start_new_session": True} | stream_options | options
        )

    def run_command(self, *command, input=None, **options):
        """Run `command` with `input` on stdin, and return its `CompletedProcess`."""
        process = self.start_process(*command, **({} if input is None else {"stdin": subprocess.PIPE}), **options)
        stdout, stderr = process.communicate(input, timeout=90)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def run_cli(self, *arguments, expected_exit_code=0, **options):
        """Run `claude-restarter`, assert `expected_exit_code` and no traceback, and return the `CompletedProcess`."""
        result = self.run_command(self.bin_directory / "claude-restarter", *arguments, **options)
        assert "Traceback" not in result.stderr
        assert result.returncode == expected_exit_code, result.stdout + result.stderr
        return result

    def install_package_copy(self, python=sys.executable):
        """Run `install` from a copy of the package, and return the directory that contains the copy."""
        package_directory = self.root / "packages"
        shutil.copytree(Path(claude_restarter.__file__).parent, package_directory / "claude_restarter")
        shutil.copytree(
            Path(__file__).parents[2] / "shell", package_directory / "claude_restarter/shell", dirs_exist_ok=True
        )
        subprocess.run([python, "-m", "claude_restarter", "install"], env=self.env, cwd=package_directory, check=True)
        return package_directory

    def build_shell_command(self, line):
        """Return the argv that runs `line` in a non-interactive bash with the `claude` function loaded."""
        return "bash", "-c", f'. "$HOME/.bashrc"\n{line}'

    def run_shell(self, line, **options):
        """Run the bash command `line` with the `claude` function loaded, and return its `CompletedProcess`."""
        return self.run_command(*self.build_shell_command(line), **options)

    def start_shell(self, line):
        """Start the bash command `line` with the `claude` function loaded, and return its `Popen`."""
        return self.start_process(*self.build_shell_command(line))

    def list_sessions(self):
        """Return the sessions that `status --json` reports."""
        return json.loads(self.run_cli("status", "--json").stdout)["sessions"]

    def find_state_files(self, pattern):
        """Return the paths that match the glob `pattern` in the product's directories, on Linux or macOS."""
        return sorted(
            path
            for base_directory in (".local", "Library")
            for path in self.home.glob(f"{base_directory}/*/claude-restarter/{pattern}")
        )

    def wait_for_state(self, state, reason=""):
        """Return the first session that `status` reports in `state`, with `reason` as a substring of its reason."""

        def find_matching_sessions():
            # Reading the records is cheaper than running `status`, but two states are computed and never stored.
            is_stored_state = state not in ("interrupted", "unwatched")
            if is_stored_state and all(record["status"]["state"] != state for record in self.read_records()):
                return []
            return [
                session
                for session in self.list_sessions()
                if session["state"] == state and reason in (session["reason"] or "")
            ]

        return self.wait_until(find_matching_sessions)[0]

    def read_log(self):
        """Return the concatenated log files of the product."""
        return "".join(path.read_text() for path in self.find_state_files("*.log") + self.find_state_files("log/*.log"))

    def wait_until(self, predicate, timeout_seconds=60):
        """Return the first truthy result of `predicate`. A timeout reports the log, records and API messages."""
        return wait_until(
            predicate, timeout_seconds, lambda: f"{self.read_log()}{self.read_records()}\n{self.api.messages}"
        )

    def wait_for_log(self, text, timeout_seconds=60):
        """Wait until the product's log contains `text`."""
        self.wait_until(lambda: text in self.read_log(), timeout_seconds)

    def record_notifications(self):
        """Configure `notifyCommand`, and return a function that lists the notifications it has received."""
        path = self.write_file("events", "")
        self.write_config(notifyCommand=["sh", "-c", 'cat >>"$HOME/events"'])
        return lambda: [json.loads(line) for line in path.read_text().splitlines()]

    def get_accepted_prompts(self):
        """Return the text of each message that the API accepted, in order."""
        return [message.text for message in self.api.messages if message.accepted]

    def get_resume_messages(self):
        """Return the messages that the API accepted after its first rejection."""
        first_rejection_index = next(
            (index for index, message in enumerate(self.api.messages) if not message.accepted), len(self.api.messages)
        )
        return [message for message in self.api.messages[first_rejection_index:] if message.accepted]

    def wait_for_single_resume(self):
        """Wait for a resume of `TASK`, assert that it is the only one, and return its message."""
        self.wait_for_log("resumed after")
        time.sleep(2)
        (message,) = self.get_resume_messages()
        assert TASK in message.prompts[0]
        return message

    def lift_limit(self):
        """Make the API accept requests again, and run `now`."""
        self.api.rejection = None
        self.run_cli("now")

    def find_processes(self, predicate=lambda process: True):
        """Return this sandbox's processes that satisfy `predicate`.

        Query a process inside `predicate`, where the error from one that has exited is suppressed.
        """
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get("TMUX_TMPDIR") == str(self.root) and predicate(process):
                    processes.append(process)
        return processes

    def find_monitors(self, predicate=lambda process: True):
        """Return the monitors that satisfy `predicate`, excluding their forked children that have yet to `exec`."""
        candidates = self.find_processes(
            lambda process: process.name().lower().startswith("python") and process.cwd() == "/"
        )
        pids = {process.pid for process in candidates}
        return self.find_processes(
            lambda process: process.pid in pids and process.ppid() not in pids and predicate(process)
        )

    def find_listeners(self):
        """Return the shell processes through which the mod receives commands."""
        return self.find_processes(lambda process: any(each.endswith("/listen.sh") for each in process.cmdline()))

    def find_watchdogs(self):
        """Return the shells that would replace a monitor."""
        return self.find_processes(lambda process: MONITOR_MODULE in process.environ().get("ON_PARENT_DEATH", ""))

    def kill_monitor_and_watchdog(self):
        """Kill the only monitor and the watchdog that would replace it."""
        (monitor,) = self.wait_until(self.find_monitors)
        (watchdog,) = self.wait_until(self.find_watchdogs)
        watchdog.kill()
        monitor.kill()

    def kill_processes(self, exclude=()):
        """Simulate a power failure: stop, then kill, every sandbox process that is not in `exclude`."""
        for signal_number in (signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL):
            for process in self.find_processes(lambda process: process not in exclude):
                with suppress(psutil.Error):
                    process.send_signal(signal_number)

    def open_terminal(self, shell="bash", *, in_tmux=False, columns=100):
        """Return a new `Terminal` at the prompt of `shell`."""
        self._terminal_count += 1
        return Terminal(self, self.root / f"terminal{self._terminal_count}", shell, in_tmux, columns)

    def start_claude(self, *arguments, **options):
        """Run `claude` with `arguments` in a new terminal, and return the terminal once the input box is drawn."""
        terminal = self.open_terminal(**options)
        terminal.send_line(shlex.join(["claude", *arguments]))
        terminal.wait_for_text("Claude Code v")
        terminal.wait_for_text("─\n❯")
        return terminal

    def start_claude_with_command(self, line, **options):
        """Run `line` in a new terminal, and return the terminal once Claude Code's input box is drawn."""
        terminal = self.open_terminal(**options)
        terminal.send_line(line)
        terminal.wait_for_text("────\n❯")
        return terminal

    def start_panel(self, *arguments, entrypoint="claude-vscode", **variables):
        """Return a new `Panel` that runs Claude Code with `arguments` and the environment `variables`."""
        return Panel(self, arguments, self.env | {"CLAUDE_CODE_ENTRYPOINT": entrypoint} | variables)

    def start_limited_panel(self, limit_seconds=7200, **options):
        """Return a new `Panel` that has submitted `TASK` into a usage limit of `limit_seconds`."""
        panel = self.start_panel(**options)
        self.api.set_usage_limit(limit_seconds)
        panel.submit_prompt(TASK)
        self.wait_until(lambda: self.api.messages)
        return panel

    def start_limited_claude(self, *arguments, limit_seconds=7200, **options):
        """Return a terminal whose session is waiting at a usage limit of `limit_seconds`, with the menu closed."""
        terminal = self.start_claude(*arguments, **options)
        self.api.set_usage_limit(limit_seconds)
        terminal.submit_prompt(TASK)
        terminal.close_menu()
        self.wait_for_state("waiting")
        return terminal

    # Store access. These methods are the only code in the end-to-end tests that knows how the product stores
    # records, queues and requests.

    def query_database(self, statement, *parameters):
        """Run `statement` on the product's database and return its rows; none if there is no readable database."""
        for path in self.find_state_files("state.db"):
            with (
                suppress(sqlite3.Error),
                closing(sqlite3.connect(f"file:{path}?mode=rw", uri=True, autocommit=True)) as connection,
            ):
                return connection.execute(statement, parameters).fetchall()
        return []

    def read_records(self):
        """Return the stored session records as dictionaries."""
        return [json.loads(data) for (data,) in self.query_database("SELECT data FROM sessions")]

    def write_records(self, records, lifecycle):
        """Insert the dictionaries `records` into the database, without validation."""
        rows = [
            (
                each["id"],
                lifecycle,
                time.time(),
                each["conversation_id"],
                os.fsencode(Path(each["cwd"]).name),
                json.dumps(each),
            )
            for each in records
        ]
        with closing(sqlite3.connect(self.get_state_directory() / "state.db")) as connection, connection:
            connection.executemany("REPLACE INTO sessions VALUES (?, ?, ?, ?, NULL, ?, ?)", rows)

    def replace_with_legacy_record(self, record):
        """Replace the row of the session `record["id"]` with the file that an earlier release would have written."""
        self.query_database("DELETE FROM sessions WHERE id = ?", record["id"])
        (self.get_state_directory() / "sessions" / f"{record['id']}.json").write_text(json.dumps(record))

    def has_session_data(self, session_id):
        """Return whether the store holds a record, lock or request for `session_id`."""
        rows = self.query_database("SELECT id FROM sessions WHERE id = ?", session_id)
        return bool(rows or self.find_state_files(f"sessions/{session_id}.*"))

    def count_queues(self):
        """Return the number of stored message queues."""
        return len(self.query_database("SELECT DISTINCT conversation_id FROM messages"))

    def get_queue_file_modes(self):
        """Return the permission bits of each file that stores queued messages."""
        return [path.stat().st_mode & 0o777 for path in self.find_state_files("state.db")]

    def count_pending_requests(self):
        """Return the number of commands that are waiting for a monitor's acknowledgement."""
        return len(self.find_state_files("sessions/*.reply"))

    def count_stored_cancels(self):
        """Return the number of cancel requests that are stored for a future monitor."""
        return len(self.query_database("SELECT * FROM cancel_requests"))

    def make_store_unwritable(self):
        """Delete the stored records and make every later write of a record fail."""
        directory = self.get_state_directory()
        (directory / "state.db").unlink()
        (directory / "state.db").mkdir()
        shutil.rmtree(directory / "sessions")
        (directory / "sessions").write_text("not a directory")

    def get_state_directory(self):
        """Return the product's state directory, which must exist."""
        return self.find_state_files("sessions")[0].parent


class Panel:
    """Claude Code as an editor panel runs it, with JSON on its standard streams."""

    def __init__(self, sandbox, arguments, environment):
        self.sandbox = sandbox
        command = "claude", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose", *arguments
        with tempfile.NamedTemporaryFile(dir=sandbox.root, delete=False) as file:
            self._output_path = Path(file.name)
            self.process = sandbox.start_process(
                *command, env=environment, stdin=subprocess.PIPE, stdout=file, stderr=file
            )

    def submit_prompt(self, text):
        record = {"type": "user", "message": {"role": "user", "content": text}}
        print(json.dumps(record), file=self.process.stdin, flush=True)

    def read_output(self):
        """Return everything that Claude Code has written to stdout and stderr."""
        return self._output_path.read_text(errors="replace")

    def wait_for_text(self, text):
        wait_until(lambda: text in self.read_output(), get_diagnostics=self.read_output)

    def close(self):
        """Close stdin, as an editor does at a reload, and wait for Claude Code to exit."""
        self.process.stdin.close()
        self.process.wait(timeout=60)


class Terminal:
    """A shell in a pane of a private tmux server. Unless `in_tmux` is true, tmux's variables are hidden from it."""

    def __init__(self, sandbox, socket, shell, in_tmux, columns):
        self.sandbox, self.socket = sandbox, socket
        env_arguments = (
            [] if in_tmux else ["-u", "TMUX", "-u", "TMUX_PANE", "-u", "TERM_PROGRAM", f"TERM={sandbox.env['TERM']}"]
        )
        self.run_tmux("new-session", "-d", "-x", str(columns), "-y", "36", "env", *env_arguments, shell, "-i")
        self.wait_for_text(SHELL_PROMPT)

    def run_tmux(self, *arguments):
        """Run a tmux command on this terminal's server, and return its stdout."""
        return self.sandbox.run_command("tmux", "-u", "-S", self.socket, "-f", os.devnull, *arguments).stdout

    def resize_rows(self, row_count):
        """Set the height, and wait until Claude Code has redrawn its input box."""
        self.run_tmux("resize-window", "-y", str(row_count))
        time.sleep(1)  # tmux passes a resize on at most four times a second, at each level.
        self.wait_for_text("─❯")

    def capture_screen(self, pane="%0"):
        """Return the visible text of `pane`, with wrapped lines joined."""
        return "\n".join(map(str.rstrip, self.run_tmux("capture-pane", "-p", "-J", "-t", pane).splitlines()))

    def has_text(self, text):
        """Return whether the screen contains `text`, ignoring whitespace."""
        return "".join(text.split()) in "".join(self.capture_screen().split())

    def wait_for_text(self, text):
        wait_until(
            lambda: self.has_text(text),
            get_diagnostics=lambda: (
                f"expected {text!r} on the screen:\n{self.capture_screen()}\n{self.sandbox.read_log()}"
            ),
        )

    def wait_for_text_absent(self, text):
        wait_until(lambda: not self.has_text(text), get_diagnostics=self.capture_screen)

    def send_keys(self, keys):
        """Send the UTF-8 bytes of `keys`, then pause so that the next call is not read as part of a paste."""
        self.run_tmux("send-keys", "-t", "%0", "-H", *(f"{byte:x}" for byte in keys.encode()))
        time.sleep(0.4)

    def send_line(self, line):
        """Send `line` and Enter to the shell."""
        self.send_keys(f"{line}\r")

    def submit_prompt(self, text):
        """Type `text` into Claude Code's input box, and press Enter once it is displayed."""
        self.send_keys(text)
        self.wait_for_text(f"─❯ {text}")
        self.send_keys("\r")

    def close_menu(self):
        """Wait for Claude Code's usage limit menu, and close it with Escape."""
        self.wait_for_text("What do you want to do?")
        time.sleep(0.5)
        self.send_keys("\x1b")
        self.wait_for_text_absent("What do you want to do?")

    def close(self):
        self.run_tmux("kill-server")
