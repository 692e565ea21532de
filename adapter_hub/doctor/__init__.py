"""`adapter-hub doctor`: checks and times each runner on this device, with no hub and no download."""
