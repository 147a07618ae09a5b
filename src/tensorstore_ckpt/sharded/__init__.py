"""Many ranks that save one checkpoint, and load it in any layout. Importing this layer does not import torch."""
