"""A back end of `torch.distributed` for CPU tensors. After this import, `init_process_group("ge")` works.

Ranks that disagree on a call, wait in a cycle or lose a peer get an error that names the ranks and the program's line.
"""

import torch.distributed as _dist

from ge_builder.torch_backend._joining import new_process_group as _new_process_group
from ge_builder.torch_backend._process_group import NAME

__all__ = ["NAME"]

_dist.Backend.register_backend(NAME, _new_process_group, extended_api=True, devices=["cpu"])
