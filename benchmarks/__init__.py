"""`make bench`: the product beside its peers, in one run. README.md gives the method."""
