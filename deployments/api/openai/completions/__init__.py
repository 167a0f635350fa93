"""`POST /v1/completions`: OpenAI's format for a prompt that gets no chat template."""
