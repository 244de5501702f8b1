"""A real cluster, each of whose machines is a network namespace with no route out."""
