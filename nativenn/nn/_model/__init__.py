"""Models: layers with their tensors on one backend, and the plans that run them."""
