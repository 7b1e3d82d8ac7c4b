"""A Windows sandbox: a home directory whose name has a space and an accent, an isolated environment and a mock API."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support.api import MockApi

CLAUDE_EXECUTABLE = Path(os.environ["CLAUDE_UNDER_TEST"])
RESTARTER_EXECUTABLE = str(Path(sysconfig.get_path("scripts"), "claude-restarter.exe"))
PWSH_EXECUTABLE, NODE_EXECUTABLE = shutil.which("pwsh"), shutil.which("node")
ONE_LINE_TASK = 'say "a & b" | 100% of %OS% ^ $HOME <it\'s> C:\\x\\" café 続 !OS! *'
TASK = f"{ONE_LINE_TASK}\nand a second line\\"
TIMEOUT_SECONDS = 60
_SYSTEM_VARIABLES = ("COMSPEC", "OS", "PATHEXT", "SYSTEMDRIVE", "SYSTEMROOT", "WINDIR")
_CTRL_C_SCRIPT = """
import ctypes, sys
console = ctypes.windll.kernel32
console.FreeConsole()
assert console.AttachConsole(int(sys.argv[1]))
console.SetConsoleCtrlHandler(None, True)
assert console.GenerateConsoleCtrlEvent(0, 0)
"""


def wait_until(condition):
    """Poll `condition`, and return its first true result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.2)
    return result


def wait_for_exit(process, expected_exit_code=0):
    """Assert that `process` exits with `expected_exit_code`, and return its (stdout, stderr)."""
    output = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_exit_code, output
    return output


def send_ctrl_c(process):
    subprocess.run([sys.executable, "-c", _CTRL_C_SCRIPT, str(process.pid)], check=True)


class WindowsSandbox:
    def __init__(self):
        self.api, self.home = MockApi(), Path(tempfile.mkdtemp(prefix="Zoë O'Neil "))
        self.project, self.bin_directory = self.home / "project", self.home / "bin"
        self.profile_file = self.home / "Documents/PowerShell/Microsoft.PowerShell_profile.ps1"
        self.function_file = self.home / ".claude-restarter/claude.ps1"
        roaming, local = self.home / "AppData/Roaming", self.home / "AppData/Local"
        for directory in (self.project, self.bin_directory, self.profile_file.parent, roaming, local / "Temp"):
            directory.mkdir(parents=True)
        (self.home / ".claude.json").write_text('{"hasCompletedOnboarding": true}')
        self.write_config()
        system_directory = Path(os.environ["SYSTEMROOT"], "System32")
        sandbox_variables = {
            "PATH": ";".join(map(str, [self.bin_directory, CLAUDE_EXECUTABLE.parent, system_directory])),
            "USERPROFILE": self.home,
            "TEMP": local / "Temp",
            "APPDATA": roaming,
            "LOCALAPPDATA": local,
            "WIN_PD_OVERRIDE_APPDATA": roaming,
            "WIN_PD_OVERRIDE_LOCAL_APPDATA": local,
            "WIN_PD_OVERRIDE_PERSONAL": self.home / "Documents",
            "ANTHROPIC_BASE_URL": self.api.url,
            "CLAUDE_CODE_OAUTH_TOKEN": "made-up",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
            "POWERSHELL_TELEMETRY_OPTOUT": 1,
            "POWERSHELL_UPDATECHECK": "Off",
        }
        inherited_variables = {
            name: value for name, value in os.environ.items() if name in _SYSTEM_VARIABLES or name.startswith("WINE")
        }
        self.environment = inherited_variables | {name: str(value) for name, value in sandbox_variables.items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for log_path in self.home.glob("AppData/Local/claude-restarter/Logs/*"):
            print(log_path.read_text("utf-8"))
        for process in self.find_processes():
            with suppress(psutil.Error):
                process.kill()
        self.api.shutdown()
        shutil.rmtree(self.home, ignore_errors=True)

    def find_processes(self):
        """Return the processes that were started in this sandbox, including monitors."""
        # Wine's desktop process inherits the environment of the first program that needs it.
        processes = [
            process for process in psutil.process_iter(["name", "environ"]) if process.info["name"] != "explorer.exe"
        ]
        return [
            process for process in processes if (process.info["environ"] or {}).get("USERPROFILE") == str(self.home)
        ]

    def write_config(self, **overrides):
        defaults = {"marginSeconds": 1, "pollIntervalSeconds": 1, "notifications": False}
        (self.home / ".claude-restarter.json").write_text(json.dumps(defaults | overrides))

    def start_process(self, *command, stdin=subprocess.DEVNULL, cwd=None, **variables):
        """Start `command` in a new console, which PowerShell and Ctrl+C require."""
        return subprocess.Popen(
            command,
            cwd=cwd or self.project,
            env=self.environment | variables,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            creationflags=subprocess.CREATE_NO_WINDOW,
        )

    def run_cli(self, *arguments, expected_exit_code=0, **options):
        return "".join(
            wait_for_exit(self.start_process(RESTARTER_EXECUTABLE, *arguments, **options), expected_exit_code)
        )

    def start_powershell(self, script):
        """Start `script` with the sandbox's profile, never the real user's."""
        script_path = self.home / "script.ps1"
        source_profile = f'. "$env:USERPROFILE/{self.profile_file.relative_to(self.home)}"'
        script_path.write_text(f"{source_profile}\n{script}", "utf-8-sig", newline="")
        return self.start_process(
            PWSH_EXECUTABLE, "-NoProfile", "-NonInteractive", "-ExecutionPolicy", "Bypass", "-File", script_path
        )

    def run_powershell(self, script):
        output, errors = wait_for_exit(self.start_powershell(script))
        assert all("claude-restarter: " in line for line in errors.splitlines()), errors
        return output.splitlines()

    def install_shim(self, content):
        """Write `content` to claude.cmd, and make it the only `claude` on PATH."""
        package = self.bin_directory / "package"
        package.mkdir()
        shutil.copy(CLAUDE_EXECUTABLE, package)
        (package / "cli.js").write_text(
            "process.exit(require('child_process')"
            ".spawnSync(__dirname + '/claude.exe', process.argv.slice(2), {stdio: 'inherit'}).status)"
        )
        (self.bin_directory / "claude.cmd").write_text(content)
        self.environment["PATH"] = self.environment["PATH"].replace(
            str(CLAUDE_EXECUTABLE.parent), str(Path(NODE_EXECUTABLE).parent)
        )

    def wait_for_state(self, state):
        """Wait until the only session is in `state`, and return it."""

        def find_session():
            sessions = json.loads(self.run_cli("status", "--json"))["sessions"]
            print(time.strftime("%X"), [(session["state"], session["reason"]) for session in sessions])
            return [session["state"] for session in sessions] == [state] and sessions[0]

        return wait_until(find_session)

    def list_answered_prompts(self):
        """Return, for each accepted API request, all the user prompts in it."""
        return [message.prompts for message in self.api.messages if message.accepted]
