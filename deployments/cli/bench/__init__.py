"""`qwen2vl bench`: timing any OpenAI-style chat server from the outside."""
