name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: scripts/tested-versions.txt
      - run: scripts/test
        env:
          # The runner has no GPU, and torch's default wheel brings gigabytes of CUDA.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  # This job has never run. docs/deployment.md says what has been checked in its place.
  kind:
    runs-on: ubuntu-latest  # it has docker, kind, kubectl, helm and jq
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: scripts/kind-check
