"""What we add to Serve's HTTP proxy."""

from deployments.proxy.middleware import set_up

__all__ = ["set_up"]
