"""The settings: one definition, and the flags, variables and files that give them values."""

from deployments.settings.definition import Settings

__all__ = ["Settings"]
