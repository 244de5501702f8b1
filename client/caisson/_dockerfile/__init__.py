"""Reads a Dockerfile and its folder as a recipe and uploads. The service interprets them."""
