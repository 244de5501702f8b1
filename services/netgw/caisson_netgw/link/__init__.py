"""The pair of sockets between the supervisor and a proxy, and the calls on it."""
