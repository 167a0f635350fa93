"""The chat page at `GET /`."""
