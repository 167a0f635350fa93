"""The load policy beside Ray's request-count policy, on simulated traffic."""
