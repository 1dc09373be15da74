"""What InfiniBand's tools and managers print."""
