"""One worker's sandbox networks, and the gateway that is their only way out."""
