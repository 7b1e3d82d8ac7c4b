"""A mock of the Messages API on loopback, sufficient to run the real Claude Code."""

import json
import math
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RATE_LIMIT_HEADER_PREFIX = "anthropic-ratelimit-unified-"


@dataclass(frozen=True)
class Message:
    """A user message that the API received."""

    timestamp: float
    prompts: list[str]  # Every user prompt in the conversation, oldest first.
    model: str
    accepted: bool

    @property
    def text(self):
        return self.prompts[-1]


@dataclass
class Rejection:
    """An error response that is active for `duration_seconds` from the first request that it applies to."""

    duration_seconds: float
    status: int = 429
    error: str = "rate_limit_error"
    text: str = "refused"
    claim: str | None = None  # The usage limit named in the rate limit headers, such as "five_hour".
    overrun_seconds: float = 0  # How long it stays active after `reset_time`.
    only_prefix: str = ""  # It applies only to conversations whose first prompt has this prefix.
    exempt_prefix: str | None = None  # It does not apply to conversations whose first prompt has this prefix.
    headers: dict = field(default_factory=dict)
    reset_time: int | None = None  # Unix time; set by the first call of `is_active`.

    @property
    def is_selective(self):
        return bool(self.only_prefix or self.exempt_prefix)

    def applies_to(self, first_prompt):
        return first_prompt.startswith(self.only_prefix) and not (
            self.exempt_prefix and first_prompt.startswith(self.exempt_prefix)
        )

    def is_active(self):
        self.reset_time = self.reset_time or math.ceil(time.time() + self.duration_seconds)
        return time.time() < self.reset_time + self.overrun_seconds


class MockApi(ThreadingHTTPServer):
    """A server whose attributes configure its responses, and which records user messages in `messages`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.response_text = "All done."
        self.response_delay_seconds = self.rejection_delay_seconds = 0
        self.headers = {}
        self.tool_call = None  # (name, input): requested once per conversation, before any rejection.
        self.rejection = None
        self.messages = []
        self.request_bodies = []  # Of every request, including auxiliary ones.
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def set_usage_limit(self, duration_seconds, claim="five_hour", **options):
        """Reject requests with the usage limit `claim` for `duration_seconds`, and return the `Rejection`."""
        self.rejection = Rejection(duration_seconds, claim=claim, **options)
        return self.rejection

    def set_error(self, duration_seconds, status, error, text):
        """Reject requests with the HTTP `status`, the error type `error` and the message `text`."""
        self.rejection = Rejection(duration_seconds, status, error, text)

    def handle_error(self, *_):
        """Suppress tracebacks, because tests kill clients during requests."""

    def build_response(self, request):
        """Return the HTTP status, headers and body for the decoded JSON `request`."""
        self.request_bodies.append(json.dumps(request))
        blocks = [block for turn in request["messages"] if turn["role"] == "user" for block in get_content_blocks(turn)]
        texts = [block["text"].strip() for block in blocks if block["type"] == "text"]
        prompts = [text for text in texts if not text.startswith(("<system-reminder>", "[Usage limit", "[Request"))]
        if not (request.get("tools") and prompts) or prompts[-1].startswith("[SUGGESTION"):
            # Reject auxiliary requests (titles, suggestions) too, or Claude Code infers that the limit has reset.
            is_limited = self.rejection and not self.rejection.is_selective and self.rejection.is_active()
            return (
                build_error_response(self.rejection)
                if is_limited
                else build_success_response(request, {"type": "text", "text": "A title"}, {})
            )
        rejection = self.rejection if self.rejection and self.rejection.applies_to(prompts[0]) else None
        has_tool_result = any(block["type"] == "tool_result" for block in blocks)
        if self.tool_call and not has_tool_result and not (rejection and rejection.is_selective):
            self._record_message(prompts, request, True)
            tool_use = {
                "type": "tool_use",
                "id": f"toolu_{uuid.uuid4().hex}",
                "name": self.tool_call[0],
                "input": self.tool_call[1],
            }
            return build_success_response(request, tool_use, self.headers)
        if rejection and rejection.is_active():
            self._record_message(prompts, request, False)
            time.sleep(self.rejection_delay_seconds)
            return build_error_response(rejection)
        self._record_message(prompts, request, True)
        time.sleep(self.response_delay_seconds)
        return build_success_response(request, {"type": "text", "text": self.response_text}, self.headers)

    def _record_message(self, prompts, request, accepted):
        """Append to `messages`, unless `request` is a retry by Claude Code or only adds a tool result."""
        previous = self.messages[-1] if self.messages else None
        if not (previous and (previous.prompts, previous.accepted) == (prompts, accepted)):
            self.messages.append(Message(time.time(), prompts, request["model"], accepted))


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, headers, body = self.server.build_response(request) if "messages" in request else (404, {}, "")
        self.send_response(status)
        for name, value in ({"content-type": "application/json", "content-length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def get_content_blocks(turn):
    return turn["content"] if isinstance(turn["content"], list) else [{"type": "text", "text": turn["content"]}]


def build_error_response(rejection):
    limit_headers = {"status": "rejected", "reset": rejection.reset_time, "representative-claim": rejection.claim}
    headers = {RATE_LIMIT_HEADER_PREFIX + name: value for name, value in limit_headers.items() if rejection.claim}
    return (
        rejection.status,
        headers | rejection.headers,
        json.dumps({"type": "error", "error": {"type": rejection.error, "message": rejection.text}}),
    )


def build_success_response(request, block, headers):
    """Return a 200 response with the single content `block`, as server-sent events if `request` streams."""
    is_text = block["type"] == "text"
    stop_fields = {"stop_reason": "end_turn" if is_text else "tool_use"}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": request["model"]}
    if not request.get("stream"):
        return 200, headers, json.dumps(message | stop_fields | {"content": [block], "usage": usage})
    if is_text:
        empty_content, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        empty_content, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    events = {
        "message_start": {"message": message | {"content": [], "usage": usage}},
        "content_block_start": {"index": 0, "content_block": block | empty_content},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": stop_fields, "usage": usage},
        "message_stop": {},
    }
    stream = "".join(
        f"event: {name}\ndata: {json.dumps({'type': name} | payload)}\n\n" for name, payload in events.items()
    )
    return 200, headers | {"content-type": "text/event-stream"}, stream
