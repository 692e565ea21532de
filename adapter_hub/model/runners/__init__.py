"""What runs a step, and how one is chosen and proved."""
