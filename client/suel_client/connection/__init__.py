"""A site's gRPC connection to the coordinator."""
