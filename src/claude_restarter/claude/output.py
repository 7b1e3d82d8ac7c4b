"""Filters for the output of `claude -p`, which forward everything except the report of a stop."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import tzinfo
from typing import Any

from claude_restarter.claude.api_errors import classify_api_error
from claude_restarter.claude.banners import classify_banner, parse_banner
from claude_restarter.claude.stops import Stop

MAX_REPORT_BYTES = 1 << 20  # Larger output is forwarded without parsing.
MAX_RESULT_BYTES = 16 << 20  # A result includes the input of each denied tool call, such as file contents.
_OBJECT_START = re.compile(r'\{\s*"')
_RESULT_MARKER = re.compile(rb'"type": ?"result"|"total_cost_usd"')
_TOKEN = re.compile(rb'\\.?|["{}]', re.DOTALL)


class OutputFilter(ABC):
    """A filter for one attempt's output. Output that is not forwarded accumulates in `withheld`."""

    def __init__(self) -> None:
        self.withheld = b""
        self.conversation_id: str | None = None
        self.banner: str | None = None
        self.is_error = False  # Claude Code reported an error, so `banner` is not a quote in an answer.
        self.resets_at: object = None
        self.error: str | None = None

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes:
        """Process `chunk` and return the bytes to forward."""

    @abstractmethod
    def finish(self) -> bytes:
        """Process the end of the output and return the remaining bytes to forward."""

    @property
    def reports_failure(self) -> bool:
        """Whether the result is marked as an error or its text is a banner."""
        return self.is_error or classify_banner(self.banner or "") is not None

    @property
    def answer(self) -> str:
        """The text of the result."""
        return self.banner or ""

    def find_stop(self, has_failed: bool, now: float, zone: tzinfo | None) -> Stop | None:
        """Return the stop that the output reports, or None. `has_failed` means that the exit code signals an error."""
        if self.banner is None or not (has_failed or self.is_error):
            return None
        cause = classify_api_error(self.banner, self.error) if self.error else None
        return parse_banner(self.banner, now, zone, cause=cause, resets_at=self.resets_at, is_recorded=True)

    def _apply_event(self, event: dict[str, Any]) -> None:
        if event.get("parent_tool_use_id"):
            return
        if isinstance(event.get("session_id"), str):
            self.conversation_id = event["session_id"]
        if is_result(event):
            self.is_error = event.get("is_error") is True
            self.banner = event["result"] if isinstance(event.get("result"), str) else None
        elif _is_stop_event(event) and event["type"] == "assistant":
            self.error = str(event["error"])
        elif _is_stop_event(event):
            self.resets_at = event["rate_limit_info"].get("resetsAt")


class BufferingFilter(OutputFilter):
    """A filter for a format that is parsed only when complete. Its size is unbounded, so the caller buffers it."""

    tail: bytes = b""

    def feed(self, chunk: bytes) -> bytes:
        """Keep the end of the output in `tail`, and return `chunk` unchanged."""
        self.tail = self.tail[-MAX_REPORT_BYTES:] + chunk
        return chunk


class TextFilter(BufferingFilter):
    """A filter for the default format, in which a stop prints only its banner."""

    @property
    def answer(self) -> str:
        """The end of the output, as text."""
        return self.tail.decode(errors="replace").strip()

    def finish(self) -> bytes:
        """Set `banner` from the end of the output."""
        text = self.answer
        # A wrapper script can print lines before it.
        self.banner = text if classify_banner(text) else text.rpartition("\n")[2] or None
        return b""


class JsonFilter(BufferingFilter):
    """A filter for the `json` format: one result object or, with `--verbose`, an array that ends with it."""

    def finish(self) -> bytes:
        """Parse the last object of the output."""
        text = self.tail.decode(errors="replace").rstrip().removesuffix("]").rstrip()
        for brace in reversed(list(_OBJECT_START.finditer(text))):
            with suppress(ValueError, RecursionError):
                event, end = json.JSONDecoder().raw_decode(text, brace.start())
                if end == len(text):
                    self._apply_event(event)
                    break
        return b""


class StreamFilter(OutputFilter):
    """A filter for `stream-json`. It also withholds results, because one can follow a limit that left no banner."""

    def __init__(self, is_resumed: bool = False, is_aggregated: bool = False) -> None:
        super().__init__()
        self.is_resumed = is_resumed  # The consumer has already received an `init` event.
        self.is_aggregated = is_aggregated  # The caller ends the stream with one result for all attempts.
        self.results: list[dict[str, Any]] = []
        self.holds_result = False
        self._partial_line = bytearray()
        self._is_forwarding_line = False  # Inside a line that is too long to report a stop.

    def feed(self, chunk: bytes) -> bytes:
        """Filter the lines that `chunk` completes, and return the bytes to forward."""
        forwarded = b""
        if self._is_forwarding_line:
            rest_of_line, newline, chunk = chunk.partition(b"\n")
            forwarded, self._is_forwarding_line = rest_of_line + newline, not newline
        lines, newline, remainder = chunk.rpartition(b"\n")
        if newline:
            forwarded += self._filter_lines(bytes(self._partial_line) + lines + newline)
            self._partial_line.clear()
        self._partial_line += remainder
        if len(self._partial_line) > (MAX_RESULT_BYTES if may_be_result(self._partial_line) else MAX_REPORT_BYTES):
            forwarded, self._is_forwarding_line = forwarded + self.release_withheld() + self._partial_line, True
            self._partial_line.clear()
        return forwarded

    def finish(self) -> bytes:
        """Filter an unterminated last line, and return the bytes to forward."""
        return self._filter_lines(bytes(self._partial_line))

    def release_withheld(self) -> bytes:
        """Clear and return the withheld output, once it is known not to report a stop."""
        released, self.withheld, self.holds_result, self.resets_at, self.error = self.withheld, b"", False, None, None
        return released

    def get_withheld_events(self, with_stop: bool) -> bytes:
        """Return the withheld lines except results. Stop events are included only if `with_stop` is true."""
        lines = [(line, parse_event(line)) for line in self.withheld.splitlines(keepends=True)]
        return b"".join(line for line, event in lines if is_message(event, with_stop))

    def _filter_lines(self, lines: bytes) -> bytes:
        if not self._may_need_parsing(lines):
            return self._forward_data(lines)
        return b"".join(map(self._filter_line, lines.splitlines(keepends=True)))

    def _filter_line(self, line: bytes) -> bytes:
        event = parse_event(line) if self._may_need_parsing(line) else {}
        self._apply_event(event)
        if is_init(event) and self.is_resumed:
            self.is_resumed = False
            return b""
        if is_result(event):
            self.results.append(event)
            if self.is_aggregated:
                return b""
            self.holds_result = True
        elif not _is_stop_event(event) or len(self.withheld) > MAX_REPORT_BYTES:
            return self._forward_data(line)
        self.withheld += line
        return b""

    def _forward_data(self, data: bytes) -> bytes:
        """Forward the withheld output and `data`, as work continued. After a result, withhold `data` to keep order."""
        if not data or ((self.holds_result or self.is_error) and len(self.withheld) < MAX_RESULT_BYTES):
            self.withheld += data
            return b""
        return self.release_withheld() + data

    @staticmethod
    def _may_need_parsing(data: bytes) -> bool:
        return any(marker in data for marker in (b'"result"', b'"rate_limit_event"', b'"error"', b'"init"'))


def parse_event(data: bytes) -> dict[str, Any]:
    """Parse `data` as a JSON object, or return an empty dict."""
    with suppress(ValueError, RecursionError):
        if isinstance(event := json.loads(data), dict):
            return event
    return {}


def encode_event(event: dict[str, Any]) -> bytes:
    """Encode `event` as compact JSON in UTF-8. A lone surrogate becomes a JSON escape."""
    return json.dumps(event, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def is_init(event: dict[str, Any]) -> bool:
    """Return whether `event` is the `init` event that starts a stream."""
    return event.get("subtype") == "init"


def is_result(event: dict[str, Any]) -> bool:
    """Return whether `event` is a result of the main thread."""
    return event.get("type") == "result" and not event.get("parent_tool_use_id")


def is_message(event: dict[str, Any], with_stop: bool) -> bool:
    """Return whether `event` precedes the task's result in the output. A stop event does so only with `with_stop`."""
    return not is_result(event) and (with_stop or not _is_stop_event(event))


def may_be_result(prefix: bytes | bytearray) -> bool:
    """Return whether a line that starts with `prefix` can be a result event."""
    return bool(_RESULT_MARKER.search(prefix, 0, 4096))


def _is_stop_event(event: dict[str, Any]) -> bool:
    limit = event.get("rate_limit_info")
    is_rejected = (
        event.get("type") == "rate_limit_event" and isinstance(limit, dict) and limit.get("status") == "rejected"
    )
    has_failed = event.get("type") == "assistant" and bool(event.get("error"))
    return (is_rejected or has_failed) and not event.get("parent_tool_use_id")


def find_event_spans(chunks: Iterable[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of each outermost object in the JSON text that `chunks` form."""
    offset = start = depth = skip = 0
    is_in_string = False
    for chunk in chunks:
        tokens, skip = _TOKEN.finditer(chunk, skip), 0
        for token in tokens:
            symbol = token[0]
            skip = symbol == b"\\"  # The escaped character is in the next chunk.
            if symbol == b'"':
                is_in_string = depth > 0 and not is_in_string
            elif symbol == b"{" and not is_in_string:
                start, depth = start if depth else offset + token.start(), depth + 1
            elif symbol == b"}" and not is_in_string and depth:
                depth -= 1
                if not depth:
                    yield start, offset + token.end()
        offset += len(chunk)
