"""One copy of the model: the `Replica`, its Serve deployment, its shard actors and their watchdog."""
