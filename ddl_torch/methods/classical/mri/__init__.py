"""Classical parallel imaging and compressed sensing."""
