"""The web console: static pages over the public REST API, and the sign-in that they need."""
