"""SGLang imports its CPU kernels by name, but PyPI has no build of them. Calling one fails."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} is not built for this machine")

    return absent
