"""What the providers for other libraries share."""
