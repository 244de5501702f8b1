"""The HTTP server under the front ends: parsing, TLS, upgrades and streamed replies."""
