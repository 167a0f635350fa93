"""From a `Chat` to a `Request`: its template, tools, tokens, spans, positions and grammar."""
