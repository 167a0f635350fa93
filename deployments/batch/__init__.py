"""`qwen2vl batch`: many requests, from files to files, on Ray Data."""
