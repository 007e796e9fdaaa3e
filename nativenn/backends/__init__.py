"""The built-in backends. Get one with `nativenn.get_backend`."""

__all__: list[str] = []
