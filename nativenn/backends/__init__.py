"""The built-in backends. Get one with `nativenn.get_backend`."""
