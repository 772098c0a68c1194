"""Treadle beside its peers and a hand-written loop. Run all with `make bench`."""
