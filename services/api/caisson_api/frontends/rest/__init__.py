"""The REST front end, generated from the `route` options in the public protos."""
