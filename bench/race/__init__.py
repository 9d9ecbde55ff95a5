"""The parts of the race between Tilefish and its peers, which `peers.py` runs."""
