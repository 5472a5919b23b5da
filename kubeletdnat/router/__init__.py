"""The router's two threads: one asks the seed's pods for their keys, and one routes handshakes by them."""
