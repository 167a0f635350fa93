"""The parts that OpenAI's request bodies are made of."""
