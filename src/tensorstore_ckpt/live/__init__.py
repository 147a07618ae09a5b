"""Live weights: a trainer publishes each step, and inference workers follow."""
