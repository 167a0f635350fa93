"""The disaggregated encoder: copies of the vision encoder in a Serve deployment of their own."""
