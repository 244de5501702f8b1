"""The blocking SDK. Generated from `_async`, but for `runtime` and `lease_renewal`."""
