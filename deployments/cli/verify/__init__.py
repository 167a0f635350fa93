"""`qwen2vl verify`. Only `command` and `replay` need the server; the rest runs without Ray or a network."""
