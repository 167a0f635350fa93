"""From messages and image bytes to a `Request`, and from tokens back to text."""
