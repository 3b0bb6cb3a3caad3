"""The targets, which `backend/target.py` lists. None imports another."""
