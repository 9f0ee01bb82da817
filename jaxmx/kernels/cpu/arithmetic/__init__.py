"""How products are summed: in floating point, or in integers. `interface.py` has the seam."""
