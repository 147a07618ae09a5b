"""The vLLM plugin. vLLM finds its parts by name, and a program imports none of them."""
