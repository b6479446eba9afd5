"""Read recordings and divide them into windows."""
