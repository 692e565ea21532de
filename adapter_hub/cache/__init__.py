"""What a first start prepares and later starts reuse. Any of it can be deleted at any time."""
