"""Finds a checkpoint (`files`, `hub`), interprets its config, and reads slices of its weights.

`families` turns the config files into a `spec`, with `processors`, `generation`, `template` and `vocabulary`.
`weights` and `adapters` read `tensors` and check their `names` against the `layout` that the spec implies.
"""
