"""Resume Claude Code when its usage limit resets."""

# The launcher needs these environment variables, and each module that it imports delays Claude Code.
OPT_OUT_VARIABLE, OPT_OUT_VALUE = "CLAUDE_RESTARTER", "off"
ESCAPE_PID_VARIABLE = "CLAUDE_RESTARTER_ESCAPE"  # The process that can press Esc where there is no tmux.
