"""A small internet for the gateway's tests: hosts that record all they receive, and no way out."""
