"""All that knows of transformers. Importing this package does not import it."""
