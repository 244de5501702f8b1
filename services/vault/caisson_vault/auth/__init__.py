"""Who calls the API: keys, console tickets and rates."""
