"""From an answer's tokens to events: its text, its reasoning and its tool calls."""
