"""The vmm's side of the pager: its process, the files that it serves, and their chunks."""
