"""HTTP/1.1 and HTTP/2 on both sides, and the exchange that joins them."""
