"""Norms as passes of their own."""
