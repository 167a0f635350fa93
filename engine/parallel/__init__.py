"""Which rank owns what, and how ranks combine their results."""
