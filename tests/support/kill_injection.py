"""`python kill_injection.py N ARGUMENT...` runs suel, and kills it before its Nth file change."""

import os
import signal
import sys
from pathlib import Path

CHANGES = {"os.rename", "os.remove", "os.symlink", "os.link", "os.mkdir", "os.rmdir"}


def install_kill_hook(step, directory):
    """Make this process kill itself just before change number `step` under `directory`."""
    remaining, process_id = [step], os.getpid()

    def count_file_change(event, arguments):
        writes = event == "open" and isinstance(arguments[1], str) and "r" not in arguments[1]
        if (writes or event in CHANGES) and os.getpid() == process_id:
            paths = [a for a in arguments[:2] if isinstance(a, str | Path)]
            if any(
                Path(path).absolute().is_relative_to(directory)
                for path in paths[: 1 + (not writes)]
            ):
                remaining[0] -= 1
                if remaining[0] < 0:
                    os.kill(process_id, signal.SIGKILL)

    sys.addaudithook(count_file_change)


if __name__ == "__main__":
    from suel_tools.cli import main

    install_kill_hook(int(sys.argv.pop(1)), Path.cwd())
    main()
