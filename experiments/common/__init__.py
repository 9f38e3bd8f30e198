"""Code that the commands share: flag parsing, error reporting, config loading and process setup."""
