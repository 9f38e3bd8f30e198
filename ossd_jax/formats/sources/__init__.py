"""Inputs that are not local files: URLs, `/vsi` paths, open datasets and arrays."""
