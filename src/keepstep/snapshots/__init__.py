"""Networks that load without their source, and still train."""
