"""From a file's bytes to the pixels that the model reads."""
