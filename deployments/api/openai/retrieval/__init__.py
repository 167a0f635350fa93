"""OpenAI's embeddings, and the routes that vLLM adds to them for pooling, scoring and reranking."""
