"""One copy of the model: the scheduler deployment, its shard actors and their watchdog."""
