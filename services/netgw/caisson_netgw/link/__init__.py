"""The pair of sockets between the broker and a proxy, and the calls on it."""
