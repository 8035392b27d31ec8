"""Spare the tests' processes most of their garbage collections. `conftest.py` puts this folder on their path.

torch and vLLM make millions of objects that stay. Looking through them takes a fifth of an import's time.
"""

import atexit
import gc

gc.set_threshold(200_000, 50, 50)
atexit.register(gc.freeze)
