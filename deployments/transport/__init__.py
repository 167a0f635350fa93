"""The sockets that carry plans to the shards and tokens to the ingresses."""
