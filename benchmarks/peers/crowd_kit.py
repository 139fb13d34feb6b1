"""crowd-kit's Dawid-Skene on a Parquet file of item, worker and answer. It prints the seconds."""

import sys
import timeit

import pandas as pd
from crowdkit.aggregation import DawidSkene

answers = pd.read_parquet(sys.argv[1]).set_axis(["task", "worker", "label"], axis=1)
print("seconds", min(timeit.repeat(lambda: DawidSkene().fit_predict(answers), number=1, repeat=2)))
