"""One worker's sandbox networks, and their only way out. `secrets/inject.py` injects secrets."""
