"""The protocol that sites and the coordinator share. It performs no I/O.

It covers study configuration, identities and keys, secret sharing, ID matching and messages.
"""

import os

# gRPC's fork handlers restart its threads in the child process, on the parent's sockets, and can
# crash a child that never uses gRPC.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
