"""Getting a call to a backend: finding one by name, joining several, and binding to hooks."""
