"""Engines that run the network. Preprocessing and decoding are the same for all of them."""
