"""Will it fit? Memory arithmetic from the config alone, shared by `qwen2vl plan` and the server. No torch."""
