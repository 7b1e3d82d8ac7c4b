"""Claude Code's command line, and the variables that mark its children.

This runs before Claude Code starts, so it imports nothing.
"""

# The tables include the subcommands and options that `--help` omits.
SUBCOMMANDS = {
    "accept-program", "agents", "apply-project-settings", "auth", "auto-mode", "config", "doctor", "edit-hook",
    "gateway", "import", "import-conversations", "install", "mcp", "migrate-installer", "plugin", "plugins", "project",
    "purge", "rc", "remote-control", "sandbox", "setup-token", "ultrareview", "update", "upgrade", "workspace-trust",
}  # fmt: skip
# Commands only as the first argument, regardless of the arguments that follow. Elsewhere they are a prompt.
LEADING_COMMANDS = {
    "attach", "bridge", "daemon", "kill", "logs", "rc", "remote", "remote-control", "respawn", "rm",
    "self-hosted-agent-proxy", "self-hosted-runner", "stop", "sync", "--bg-pty-host", "--bg-spare",
    "--check-settings-text", "--chrome-native-host", "--claude-in-chrome-mcp", "--computer-use-mcp", "--daemon-worker",
    "--preload", "--settings-schema", "--update", "--upgrade", "--voice-call-helper",
}  # fmt: skip
NON_CONVERSATION_OPTIONS = {
    "--attach-serve", "--background", "--bg", "--cloud", "--desktop", "--environment", "--help", "--init-only",
    "--pool", "--remote", "--rewind-files", "--sdk-url", "--tmux", "--version", "-V",
}  # fmt: skip
SHORT_OPTIONS = {
    "c": "--continue", "d": "--debug", "h": "--help", "n": "--name", "p": "--print", "r": "--resume",
    "v": "--version", "w": "--worktree",
}  # fmt: skip
SKIP_PERMISSIONS_OPTIONS = ("--dangerously-skip-permissions", "--allow-dangerously-skip-permissions")

# Options by number of values.
NO_VALUE_OPTIONS = {
    "--agents-view-if-allowed", "--allow-account-switch", "--allow-dangerously-skip-permissions",
    "--allow-other-models", "--await-claim", "--await-initialize", "--ax-screen-reader", "--background", "--bare",
    "--bg", "--brief", "--chrome", "--continue", "--dangerously-skip-permissions", "--debug-to-stderr",
    "--deep-link-origin", "--desktop", "--disable-slash-commands", "--enable-auth-status", "--enable-auto-mode",
    "--exclude-dynamic-system-prompt-sections", "--fork-session", "--forward-subagent-text", "--help",
    "--hold-repository-while-parked", "--host-auth-is-org-sign-in", "--ide", "--ignore-persisted-trust",
    "--include-hook-events", "--include-partial-messages", "--include-unsupported-models", "--init", "--init-only",
    "--maintenance", "--managed-settings-in-initialize", "--mcp-debug", "--no-chrome", "--no-session-persistence",
    "--plan-mode-required", "--print", "--replay-user-messages", "--reply-on-resume", "--restricted", "--safe-mode",
    "--self-hosted-runner-wizard", "--session-mirror", "--stand-in-rules-from-checkout", "--strict-mcp-config",
    "--tmux", "--verbose", "--version", "-d2e",
}  # fmt: skip
SINGLE_VALUE_OPTIONS = {
    "--advisor", "--agent", "--agent-color", "--agent-id", "--agent-name", "--agent-type", "--agents",
    "--append-subagent-system-prompt", "--append-subagent-system-prompt-file", "--append-system-prompt",
    "--append-system-prompt-file", "--attach-serve", "--autocompact", "--client-data-url", "--correlation-id",
    "--debug-file", "--deep-link-cwd-b64", "--deep-link-last-fetch", "--deep-link-repo", "--effort", "--environment",
    "--fallback-model", "--fast-mode", "--forward-home-settings", "--host-env-names", "--host-provided-context",
    "--host-provided-context-file", "--inherit-permission-mode", "--initialize-fields", "--input-format",
    "--instruction-dirs", "--json-schema", "--launch-model-request", "--lead-shell-folder", "--lead-verify-key",
    "--managed-settings", "--max-budget-usd", "--max-thinking-tokens", "--max-turns", "--messaging-socket-path",
    "--metadata", "--model", "--name", "--on-branch", "--output-format", "--parent-session-id", "--permission-mode",
    "--permission-prompt-tool", "--permission-prompts", "--plan-mode-instructions", "--plugin-dir",
    "--plugin-dir-no-mcp", "--plugin-url", "--pool", "--prefill", "--prefill-b64", "--proactivity",
    "--project-config-root", "--ref", "--remote-control-session-name-prefix", "--resume-drops-turn",
    "--resume-session-at", "--rewind-files", "--runner-declares", "--sandbox-settings", "--sdk-url",
    "--session-began-as-copy", "--session-id", "--setting-sources", "--settings", "--system-prompt",
    "--system-prompt-file", "--system-prompt-snapshot", "--task-budget", "--team-name", "--teammate-mode", "--thinking",
    "--thinking-display", "--tree-ready-file", "--watch-artifact", "--watch-artifact-no-autoreact", "--workload",
}  # fmt: skip
OPTIONAL_VALUE_OPTIONS = {
    "--cloud", "--debug", "--from-pr", "--prompt-suggestions", "--rc", "--remote", "--remote-control", "--resume",
    "--teleport", "--worktree",
}  # fmt: skip
VARIADIC_OPTIONS = {
    "--add-dir", "--allowed-tools", "--allowedTools", "--betas", "--channels", "--checkout-stand-in",
    "--dangerously-load-development-channels", "--disallowed-tools", "--disallowedTools", "--file", "--mcp-config",
    "--tools",
}  # fmt: skip
KNOWN_OPTIONS = NO_VALUE_OPTIONS | SINGLE_VALUE_OPTIONS | OPTIONAL_VALUE_OPTIONS | VARIADIC_OPTIONS

CONVERSATION_OPTIONS = {"--continue", "--resume", "--session-id", "--fork-session", "--from-pr", "--teleport"}
FIRST_RUN_OPTIONS = CONVERSATION_OPTIONS | {
    "--deep-link-cwd-b64", "--deep-link-last-fetch", "--deep-link-origin", "--deep-link-repo", "--file", "--init",
    "--maintenance", "--prefill", "--prefill-b64", "--reply-on-resume", "--resume-drops-turn", "--resume-session-at",
    "--session-began-as-copy", "--tree-ready-file", "--worktree",
}  # fmt: skip
DESCRIPTOR_PREFIXES = ("/dev/fd/", "/proc/self/fd/")  # The shell expands <(command) to such a path.
_CHILD_VARIABLES = (
    "CLAUDECODE", "CLAUDE_CODE_ENTRYPOINT", "CLAUDE_CODE_CHILD_SESSION", "CLAUDE_CODE_SESSION_ID", "CLAUDE_JOB_DIR",
    "CLAUDE_PID",
)  # fmt: skip


class Option:
    """An option with its values. `attached` means that the value is in the same argument, as in `--name=value`."""

    def __init__(self, name: str, values: list[str], attached: bool = False) -> None:
        self.name, self.values, self.attached = name, values, attached

    def to_arguments(self) -> list[str]:
        """Return the command-line arguments for this option."""
        if not (self.attached and self.values):
            return [self.name, *self.values]
        return [f"{self.name}{'=' if self.name.startswith('--') else ''}{self.values[0]}"]

    def with_values(self, values: list[str]) -> Option:
        """Return a copy of this option with `values`."""
        return Option(self.name, values, self.attached)


class Arguments:
    """A command line, parsed into options and operands."""

    def __init__(self, arguments: list[str]) -> None:
        self.options: list[Option] = []
        self.operands: list[str] = []
        leading_argument = next((argument for argument in arguments if argument not in SKIP_PERMISSIONS_OPTIONS), None)
        self.is_subcommand = leading_argument == "daemon" or bool(LEADING_COMMANDS.intersection(arguments[:1]))
        remaining = arguments[::-1]
        while remaining and remaining[-1] != "--":
            argument = remaining.pop()
            if argument.startswith("--") or argument in KNOWN_OPTIONS:
                name, separator, value = argument.partition("=")
                self.options.append(Option(name, [value], True) if separator else _consume_option(name, remaining))
            elif _is_option(argument):
                self._parse_short_options(argument[1:], remaining)
            else:
                self.is_subcommand |= not self.operands and argument in SUBCOMMANDS and not self.has_option("--print")
                self.operands.append(argument)
        self.operands += remaining[-2::-1]

    def _parse_short_options(self, letters: str, remaining: list[str]) -> None:
        for end_index, letter in enumerate(letters, 1):
            name = SHORT_OPTIONS.get(letter, f"-{letter}")
            if end_index == len(letters):
                self.options.append(_consume_option(name, remaining))
            elif name in NO_VALUE_OPTIONS:
                self.options.append(Option(name, []))
            else:
                self.options.append(Option(name, [letters[end_index:]], True))
                return

    def has_option(self, *names: str) -> bool:
        """Return whether any option in `names` is present."""
        return any(option.name in names for option in self.options)

    def get_value(self, name: str) -> str | None:
        """Return the value of the last option called `name`, or None."""
        return get_option_value(self.options, name)

    def is_conversation(self) -> bool:
        """Return whether this command line runs a conversation in the process that it starts."""
        return not self.is_subcommand and not self.has_option(*NON_CONVERSATION_OPTIONS)

    def disables_mods(self) -> bool:
        """Return whether Claude Code loads no mod from the user's config directory."""
        sources = self.get_value("--setting-sources")
        return self.has_option("--bare", "--safe-mode") or (sources is not None and "user" not in sources)

    def list_descriptors(self) -> set[int]:
        """Return the file descriptors that option values refer to, except the standard streams."""
        values = [value for option in self.options for value in option.values if value.startswith(DESCRIPTOR_PREFIXES)]
        return {int(number) for value in values if (number := value.rpartition("/")[2]).isdecimal()} - {0, 1, 2}

    def select_persistent_options(self, is_piped: bool = False, prompt: str | None = None) -> list[Option]:
        """Return the options that also apply when the conversation is resumed.

        The arguments after an unknown option are treated as its values, except for the prompt. `prompt` is the prompt
        that Claude Code recorded, if known. `is_piped` means that the prompt may have come from standard input.
        """
        options = remove_options(self.options, *FIRST_RUN_OPTIONS)
        matches = [] if self.operands else _find_prompt_values(options, is_piped, prompt)
        for option, index in matches[-1:]:
            options[options.index(option)] = option.with_values(option.values[:index] + option.values[index + 1 :])
        return options


def serialize_options(options: list[Option]) -> list[str]:
    """Return the command-line arguments for `options`."""
    return [argument for option in options for argument in option.to_arguments()]


def get_option_value(options: list[Option], name: str) -> str | None:
    """Return the value of the last option called `name` in `options`, or None."""
    values = [option.values[0] for option in options if option.name == name and option.values]
    return values[-1] if values else None


def remove_options(options: list[Option], *names: str) -> list[Option]:
    """Return `options` without those in `names`."""
    return [option for option in options if option.name not in names]


def replace_options(options: list[Option], replacements: list[Option]) -> list[Option]:
    """Return `options` with `replacements` appended, and without earlier options of the same names."""
    return remove_options(options, *(option.name for option in replacements)) + replacements


def _find_prompt_values(options: list[Option], is_piped: bool, prompt: str | None) -> list[tuple[Option, int]]:
    """Return the values of unknown `options` that may be the prompt, each as its option and its index."""
    ambiguous = [option for option in options if option.name not in KNOWN_OPTIONS and not option.attached]
    values = {(option, index): value for option in ambiguous for index, value in enumerate(option.values)}
    if prompt is not None:  # Piped text follows the argument on a new line.
        return [position for position, value in values.items() if prompt and _is_prompt_prefix(value, prompt)]
    sentences = [position for position, value in values.items() if len(value.split()) > 1]
    return sentences or [(option, index) for option, index in values if index or not is_piped]


def _is_prompt_prefix(argument: str, prompt: str) -> bool:
    return f"{prompt.strip()}\n".startswith(f"{argument.strip()}\n")


def _is_option(argument: str) -> bool:
    return len(argument) > 1 and argument[0] == "-"


def _consume_option(name: str, remaining: list[str]) -> Option:
    """Pop the values of the option `name` from `remaining`, which holds the unparsed arguments in reverse order."""
    values = [remaining.pop()] if remaining and (name in SINGLE_VALUE_OPTIONS or name in VARIADIC_OPTIONS) else []
    is_variadic = name in VARIADIC_OPTIONS or name not in KNOWN_OPTIONS
    while remaining and name not in NO_VALUE_OPTIONS and not _is_option(remaining[-1]) and (is_variadic or not values):
        values.append(remaining.pop())
    return Option(name, values)


def is_inside_claude(environment: dict[str, str]) -> bool:
    """Return whether `environment` is that of one of Claude Code's tools or hooks."""
    # The editor extensions set CLAUDECODE in their terminals too, but only Claude Code itself sets an entry point.
    is_editor_terminal = "CLAUDE_CODE_SSE_PORT" in environment and "CLAUDE_CODE_ENTRYPOINT" not in environment
    return bool(environment.get("CLAUDECODE")) and not is_editor_terminal


def is_enabled_value(value: str | None) -> bool:
    """Return whether Claude Code reads `value`, of an environment variable, as true."""
    return (value or "").lower() in ("1", "true", "yes", "on")


def remove_child_variables(environment: dict[str, str]) -> dict[str, str]:
    """Return `environment` such that a Claude Code that gets it is a session of its own."""
    return {name: value for name, value in environment.items() if name not in _CHILD_VARIABLES}
