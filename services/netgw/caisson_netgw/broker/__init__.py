"""The part of netgw that is root. It starts proxies and serves them, and reads no traffic."""
