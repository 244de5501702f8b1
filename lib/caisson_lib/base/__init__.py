"""What every other layer uses: the error type, tasks, files, folders and failpoints."""
