"""Code that the label formats share."""
