"""Will it fit? Memory arithmetic without the weights, shared by `qwen2vl plan` and the server. No torch."""
