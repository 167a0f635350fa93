"""Adapters that are loaded while serving: the shared `registry` of their names, and an ingress's use of it."""
