"""Limits on input, all well above real use. docs/formats.md lists them."""

MAX_DEVICES = 1 << 20
MAX_DIMS = 32
MAX_DOCUMENT_BYTES = 256 << 20
MAX_HEADER_BYTES = 100_000_000
MAX_METADATA_BYTES = 8 << 30
MAX_NAME_BYTES = 1 << 16
MAX_TENSORS = 1 << 20
