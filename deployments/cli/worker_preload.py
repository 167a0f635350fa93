"""Each worker of the Ray that `qwen2vl serve` starts imports this first."""

from deployments.cli.quick_imports import make_imports_quick

make_imports_quick()
