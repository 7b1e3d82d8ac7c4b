"""A mock API that responds with a fixed sequence of steps, and helpers for headless tests."""

import signal
import time
import uuid

from support.api import MockApi, Rejection, build_error_response, build_success_response, get_content_blocks

USAGE_LIMIT = object()


def build_tool_call(name, **tool_input):
    return {"type": "tool_use", "name": name, "input": tool_input}


def build_touch_call(path):
    return build_tool_call("Bash", command=f"touch {path}")


class ScriptedApi(MockApi):
    """Answers each model request, including a subagent's, with the next step: a tool call, a string or USAGE_LIMIT."""

    def __init__(self, steps, limit_seconds):
        super().__init__()
        self.steps, self.limit_seconds = list(steps), limit_seconds
        self.accepted_requests = []

    def build_response(self, request):
        blocks = [block for turn in request["messages"] if turn["role"] == "user" for block in get_content_blocks(turn)]
        texts = [block["text"].strip() for block in blocks if block["type"] == "text"]
        if not request.get("tools") or texts[-1].startswith("[SUGGESTION"):
            return super().build_response(request)
        step = self.steps.pop(0) if self.steps else self.response_text
        if step is USAGE_LIMIT:
            return build_error_response(
                Rejection(0, claim="five_hour", reset_time=int(time.time() + self.limit_seconds))
            )
        self.accepted_requests.append(request)
        block = {"type": "text", "text": step} if isinstance(step, str) else step | {"id": f"toolu_{uuid.uuid4().hex}"}
        return build_success_response(request, block, self.headers)


def use_scripted_api(sandbox, *steps, limit_seconds=1):
    """Replace `sandbox.api` with a `ScriptedApi`, and return it. Each usage limit lasts `limit_seconds`."""
    sandbox.api.shutdown()
    sandbox.api.server_close()
    sandbox.api = ScriptedApi(steps, limit_seconds)
    sandbox.env["ANTHROPIC_BASE_URL"] = sandbox.api.url
    return sandbox.api


def interrupt_waiting_run(sandbox, *flags, task="work"):
    """Start `run` with Claude Code's `flags`, and send it SIGTERM once it is waiting."""
    process = sandbox.start_process("claude-restarter", "run", task, "--", *flags)
    sandbox.wait_for_state("waiting")
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)


def resume_run(sandbox, *arguments):
    """Run `resume` with `arguments`, end its wait with `now`, and return its stdout."""
    process = sandbox.start_process("claude-restarter", "resume", "--yes", *arguments)
    sandbox.wait_until(lambda: "reopening" in sandbox.read_log() or process.poll() is not None)
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("now")
    return process.communicate(timeout=60)[0]
