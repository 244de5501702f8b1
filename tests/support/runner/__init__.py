"""What `tests/run.sh` runs once all is installed: it finds the suites and runs them."""
