"""The arithmetic that differs between a CPU and a GPU: one contract, and a file or two for each back end."""
