"""One `claude -p` process. The first starts before the rest of the package loads, so this imports little."""

import os
import time
import uuid
lazy import threading
lazy from collections.abc import Iterable

from claude_restarter.claude.arguments import (
    CONVERSATION_OPTIONS,
    Arguments,
    Option,
    is_enabled_value,
    replace_options,
    serialize_options,
)
from claude_restarter.system.commands import (
    ChildProcess,
    Command,
    block_termination_signals,
    unblock_termination_signals,
)

JSON_OUTPUT = Option("--output-format", ["json"])


class HeadlessChild:
    """A `claude -p` that writes to the pipe `stdout` and, if `has_input_pipe`, reads from the pipe `stdin`.

    `descriptor_contents` is what it will read from each inherited descriptor, as from `<(command)`.
    """

    def __init__(self, command: Command, has_input_pipe: bool, descriptor_contents: dict[int, bytes]) -> None:
        self.descriptor_contents, self.parent_pid = descriptor_contents, os.getppid()
        for descriptor, content in descriptor_contents.items():
            replace_with_pipe(descriptor, content)
        self.stdin: int | None = None
        self.stdout, stdout_writer = os.pipe()
        redirections = {1: stdout_writer}
        if has_input_pipe:
            redirections[0], self.stdin = os.pipe()
        self._stderr_thread = None
        # If only its standard error is a terminal, Claude Code repeats an API error there. We print the original.
        if os.isatty(1) and os.isatty(2):
            stderr_reader, redirections[2] = os.pipe()
            self._stderr_thread = threading.Thread(target=_copy_to_stderr, args=[stderr_reader], daemon=True)
            self._stderr_thread.start()
        self.started_at = time.time()
        try:
            self.process = ChildProcess(command, redirections)
        finally:
            for descriptor in redirections.values():
                os.close(descriptor)

    def wait_for_exit(self) -> int:
        """Close `stdout`, and return the exit code, or the negative number of the signal that ended the child."""
        os.close(self.stdout)
        exit_code = self.process.wait()
        if self._stderr_thread:
            self._stderr_thread.join(1)  # A process that the child left running can keep the pipe open.
        return exit_code

    def copy_streams_until_exit(self) -> int:
        """Only copy input and output, because the rest of the package has failed. Return the exit code."""
        unblock_termination_signals()
        if self.stdin is not None:
            start_writer_thread(_read_chunks(0), self.stdin)
        _write_chunks(_read_chunks(self.stdout), os.dup(1))
        return self.wait_for_exit()


def start_first_attempt(command: Command, needs_result: bool = False) -> tuple[HeadlessChild, str | None]:
    """Start `command`, and return it with the conversation ID that we assigned, if any. Signals stay pending."""
    block_termination_signals()
    arguments = Arguments(command.arguments)
    descriptor_contents = read_descriptors(arguments)
    if needs_json_output(command, needs_result):
        command = apply_options(command, arguments, [JSON_OUTPUT])
    command, conversation_id = assign_conversation_id(command)
    has_input_pipe = not (is_persistent(command) or os.isatty(0))
    return HeadlessChild(command, has_input_pipe, descriptor_contents), conversation_id


def assign_conversation_id(command: Command) -> tuple[Command, str | None]:
    """Assign a new conversation its ID: text output does not name it, and other runs may share the directory."""
    if Arguments(command.arguments).has_option(*CONVERSATION_OPTIONS) or not is_persistent(command):
        return command, None
    conversation_id = str(uuid.uuid4())
    return command.with_arguments(["--session-id", conversation_id, *command.arguments]), conversation_id


def read_descriptors(arguments: Arguments) -> dict[int, bytes]:
    """Return the content of each descriptor that `arguments` name: a pipe can be read only once."""
    contents = {}
    for descriptor in arguments.list_descriptors():
        with open(descriptor, "rb", closefd=False) as file:
            contents[descriptor] = file.read()
    return contents


def is_persistent(command: Command) -> bool:
    """Return whether Claude Code writes a transcript for `command`."""
    is_skipped = is_enabled_value(command.environment.get("CLAUDE_CODE_SKIP_PROMPT_HISTORY"))
    return not (is_skipped or Arguments(command.arguments).has_option("--no-session-persistence"))


def needs_json_output(command: Command, needs_result: bool) -> bool:
    """Return whether we request JSON and print the text ourselves.

    Without a transcript, nothing else reports the consumed budget or, for `needs_result`, the denied tool calls.
    """
    arguments = Arguments(command.arguments)
    has_budget = (
        arguments.has_option("--max-budget-usd", "--max-turns") or "CLAUDE_CODE_MAX_TURNS" in command.environment
    )
    is_text = arguments.get_value("--output-format") in (None, "text")
    return (has_budget or needs_result) and is_text and not is_persistent(command)


def apply_options(command: Command, arguments: Arguments, options: list[Option]) -> Command:
    """Return `command` with `arguments`, in which `options` replace those of the same names."""
    new_arguments = [*serialize_options(replace_options(arguments.options, options)), "--", *arguments.operands]
    return command.with_arguments(new_arguments) if options else command


def start_writer_thread(chunks: Iterable[bytes], descriptor: int) -> None:
    """Write `chunks` to `descriptor` in the background, and close it."""
    threading.Thread(target=_write_chunks, args=(chunks, descriptor), daemon=True).start()


def _write_chunks(chunks: Iterable[bytes], descriptor: int) -> None:
    """Write until either side ends, and close `descriptor`."""
    try:
        for chunk in chunks:
            while chunk:
                chunk = chunk[os.write(descriptor, chunk) :]
    except OSError:
        return
    finally:
        os.close(descriptor)


def _copy_to_stderr(descriptor: int) -> None:
    try:
        with open(descriptor, "rb", 0), open(2, "wb", closefd=False) as terminal:
            for chunk in _read_chunks(descriptor):
                terminal.write(chunk)
                terminal.flush()
    except OSError:  # The terminal was closed.
        return


def replace_with_pipe(descriptor: int, content: bytes) -> None:
    """Make `descriptor` a pipe from which `content` can be read."""
    reader, writer = os.pipe()
    start_writer_thread([content], writer)
    os.dup2(reader, descriptor)
    os.close(reader)


def _read_chunks(descriptor: int) -> Iterable[bytes]:
    return iter(lambda: os.read(descriptor, 1 << 16), b"")
