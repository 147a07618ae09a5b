"""Checks of the vLLM plugin against vLLM's own release, in an environment of its own. `make vllm` runs them."""


def cpu_platform_name() -> str:
    """The entry point of the platform, which vLLM calls before the platform's module can be imported."""
    return f"{__name__}.cpu_platform.PortableCpu"
