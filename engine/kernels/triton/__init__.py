"""The GPU's own kernels, in Triton. Importing any module here needs the triton package."""
