"""Vector code, vector maths, and the generated module."""
