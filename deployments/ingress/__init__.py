"""Taking a `Chat` in, whatever its wire format: admission, fetching, preparation and failover."""
