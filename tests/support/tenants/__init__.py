"""Two tenants, and a request for every RPC and E2B route that aims at the first one's records."""
