"""Runs a `StepPlan` on one rank.

A step goes through `runner`, which uses `features`, `batch` or `graphs`, and then `sampler` with its `penalties` and
`constraints`. Start-up is `start`, with `device`, `memory`, `cache` and `synthetic`. `ranks` holds the executors.
"""
