"""The gRPC services. They translate, and leave decisions to the rest of the package."""
