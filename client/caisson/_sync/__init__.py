"""The blocking SDK. All but `runtime` is generated from `caisson._async`."""
