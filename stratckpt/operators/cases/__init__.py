"""Case documents, as the schemas in `schemas/infer-*.schema.json` describe them."""
