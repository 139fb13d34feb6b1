"""The entry point. A simulated site's process runs this file again, so it imports little."""

import gc

lazy from suel_tools import cli


def main() -> None:
    """Run the `suel` command, with garbage collection tuned for a short-lived process."""
    # By default, Python would search the libraries for garbage several times as they load.
    gc.set_threshold(20_000)
    try:
        cli.main()
    finally:
        gc.freeze()  # And once more on the way out.


if __name__ == "__main__":
    main()
