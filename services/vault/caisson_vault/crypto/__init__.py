"""The root key, and the certificate authority that guests trust."""
