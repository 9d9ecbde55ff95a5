"""Attention: the steps, their tensors, and a file for each library that runs them."""
