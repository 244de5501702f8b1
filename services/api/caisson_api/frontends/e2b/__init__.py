"""The wire protocol of E2B's SDKs, as a translation onto the native RPCs."""
