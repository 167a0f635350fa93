"""Every Python that the tests start imports this first, since tests/conftest.py puts its folder in PYTHONPATH.

Those processes spend most of their lives importing torch, transformers and Ray. At the default threshold of 700, the
garbage collector takes about a fifth of that time, and finds next to nothing.
"""

import gc

gc.set_threshold(100_000)
