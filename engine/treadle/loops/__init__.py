"""The fit loop, the evaluation loop and the update step. Start reading at `fit.py`."""
