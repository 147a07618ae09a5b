"""NumPy, torch and JAX arrays in and out. torch and JAX are imported on first use."""
