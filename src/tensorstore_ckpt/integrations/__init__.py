"""torch models, training state and Lightning. Only `lightning` imports its framework when it is imported."""
