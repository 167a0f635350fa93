"""What the wire formats share: reading a body, routing it, and streaming the reply."""
