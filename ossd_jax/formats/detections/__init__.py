"""Detection files: one module per format."""
