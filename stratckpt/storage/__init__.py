"""Every access to a file or an object."""
