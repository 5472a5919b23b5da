"""Breaks real paths at random, and holds `doctor` to what real packets show. See README.md."""
