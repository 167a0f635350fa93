"""The CPU's own kernels: C++ that is compiled for the processor at the first start, and the Python that calls it."""
