"""How a module is refused when it is patched."""


class UnsupportedError(Exception):
    """Why a module is left as it is."""
