"""The sections of operators.py."""
