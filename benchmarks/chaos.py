"""Studies of real processes, with kill -9 and cut connections at random moments.

python benchmarks/chaos.py [--studies 200] [--seed 0]
"""

import argparse
import tempfile

from support.chaos import run_chaos_studies


def main():
    """Run the studies, and print how many faults of each kind interrupted one."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        fault_counts = dict(run_chaos_studies(directory, arguments.studies, arguments.seed))
    print(f"All {arguments.studies} studies were right. Faults during an attempt: {fault_counts}")


if __name__ == "__main__":
    main()
