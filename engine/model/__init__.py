"""One rank's slice of the vision encoder and the text decoder."""
