"""A long run of mixed requests against a real server, with faults, disconnects and bad input."""
