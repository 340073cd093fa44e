"""What this machine's processor offers."""


def cpu_features() -> set[str]:
    """Its instruction sets by LLVM's names, such as "avx512bf16"."""
    from llvmlite.binding import get_host_cpu_features

    return {name for name, present in get_host_cpu_features().items() if present}
