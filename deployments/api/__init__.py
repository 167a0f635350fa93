"""The HTTP API. It knows nothing of Ray: a `Model` is handed to it."""
