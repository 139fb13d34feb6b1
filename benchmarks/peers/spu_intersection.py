"""SecretFlow's KKRT intersection of the `id` column of some CSV files, with no network or TLS.

Takes one file for each party, and prints the seconds that the parties' threads took.
"""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "OMP_WAIT_POLICY": "passive"}


def main(files):
    """Intersect the IDs in `files`, with one thread per party, and print the seconds."""
    from spu import libspu, psi

    link_config = libspu.link.Desc()
    link_config.recv_timeout_ms = 10**6
    for file in files:
        link_config.add_party(file, file)
    protocol = psi.PsiProtocolConfig(psi.parse_protocol("PROTOCOL_KKRT_NPC"), broadcast_result=True)

    def run_party(rank):
        """Run the protocol as party `rank`, which writes the common IDs to a CSV file."""
        source = psi.InputParams(path=files[rank], selected_keys=["id"], keys_unique=True)
        output = psi.OutputParams(path=f"./common{rank}.csv")
        job = psi.PsiExecuteConfig(protocol, source, output)
        psi.psi_execute(job, libspu.link.create_mem(link_config, rank))

    threads = [threading.Thread(target=run_party, args=[rank]) for rank in range(len(files))]
    start = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert Path("common0.csv").stat().st_size > 1000
    print(f"\nseconds {time.perf_counter() - start}")


with tempfile.TemporaryDirectory() as directory:
    os.chdir(directory)
    main(sys.argv[1:])
