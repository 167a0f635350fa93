"""The Hugging Face Hub: a `snapshot` of one commit in the cache, its `download`, and the `retries` of what fails."""
