"""A conversation in `claude -p` or `run`: each attempt's output is relayed, and a message starts the next attempt."""
