"""What every route shares: access, bodies, uploads and replies."""
