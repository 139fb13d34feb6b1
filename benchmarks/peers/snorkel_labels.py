"""Prints the seconds in which Snorkel's LabelModel fits and scores the votes in a .npy file."""

import sys
import time

import numpy as np
from snorkel.labeling.model import LabelModel

votes = np.load(sys.argv[1]).astype(int)
start = time.perf_counter()
model = LabelModel(verbose=False)
model.fit(votes, seed=0, progress_bar=False)
model.predict_proba(votes)
print(f"seconds {time.perf_counter() - start}")
