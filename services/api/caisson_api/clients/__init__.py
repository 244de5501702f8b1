"""How the api calls the other services, and caches what they answer."""
