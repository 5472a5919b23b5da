"""Where Nodes and mesh members come from: the API server, or a file."""
