"""Parsers and connections for HTTP/1.1, HTTP/2, DNS and the TLS ClientHello."""
