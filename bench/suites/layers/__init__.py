"""Whole transformer layers."""
