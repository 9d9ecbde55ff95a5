"""Fits the planners' cost models to timings. docs/contributing.md has the steps."""
