"""Code that the commands share: flag parsing, multi-host start-up, logging and error reporting."""
