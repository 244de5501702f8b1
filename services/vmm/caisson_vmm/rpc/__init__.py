"""The gRPC services. They translate, and call the layers below."""
