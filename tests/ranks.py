"""Runs a program in two processes on the CPU, as torchrun would.

They are forks of one server, since each would take longer to import torch than to run.
"""

import multiprocessing
import os
import sys
from unittest import mock

_IMPORTS = ["kgen.api", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama"]
_OF_THE_SERVER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def run_ranks(program, folder, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTS)
    given = (program, folder, arguments)
    ranks = [context.Process(target=_run, args=(rank, *given)) for rank in "01"]
    with mock.patch.dict(os.environ, _OF_THE_SERVER, PYTHONPATH=os.pathsep.join(sys.path)):
        for rank in ranks:
            rank.start()
    try:
        for rank in ranks:
            rank.join(timeout=400)
        assert [rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def _run(rank, program, folder, arguments):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.argv[1:] = arguments
    exec(program, {"__name__": "__main__"})
