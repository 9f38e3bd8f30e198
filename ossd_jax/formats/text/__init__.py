"""Parsing and writing of plain text, CSV, JSON and XML files."""
