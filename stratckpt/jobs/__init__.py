"""A job's parallelism: read from evidence, and turned into layouts."""
