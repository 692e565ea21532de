"""An adapter's tensors, and the form that they take on the device."""
