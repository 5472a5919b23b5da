"""A seeded, bounded chaos run with the product at both ends of the tunnel. See README.md.

It sees the product only from outside, and imports none of it.
"""
