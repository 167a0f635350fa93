"""Measuring the server against its speed targets, beside transformers and other servers."""
