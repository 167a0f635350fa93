"""The benchmarks. Each runs as `python -m scripts.bench.NAME`."""
