"""`adapter-hub bench`: workloads, a load driver, and the measurements of the hub against itself."""
