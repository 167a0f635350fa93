"""The GPU's own kernels, in Triton. Every module here except `layers` needs the triton package."""
