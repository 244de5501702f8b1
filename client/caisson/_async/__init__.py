"""The SDK's calls. `tools/sync_sdk.py` makes `caisson._sync` from every module but `runtime`."""
