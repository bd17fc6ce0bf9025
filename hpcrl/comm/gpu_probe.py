"""A script that gives MPI a buffer on the named device, in a world of its own. Status 0 means it works."""

import resource
import sys


def _main(device: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is one of the expected answers
    from hpcrl.comm.mpi import MPI  # isort: skip  # before the GPU is in use, as in a rank
    import torch

    if device != "cpu":
        torch.cuda.set_device(device)
    # The ones are complete once they have been copied, and a sum in place would not touch them.
    sent, received = torch.ones(1 << 20).to(device), torch.zeros(1 << 20).to(device)
    MPI.COMM_WORLD.Allreduce(sent, received)
    sys.exit(0 if torch.equal(sent, received) else 1)


if __name__ == "__main__":
    _main(sys.argv[1])
