"""Models, hubs and stand-ins that the tests share."""
