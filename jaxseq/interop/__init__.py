"""Weights from PyTorch and from earlier versions. Nothing here imports torch or unpickles."""

from jaxseq.interop.modules import from_torch
from jaxseq.interop.state import load_state_dict, save_state_dict, state_dict
from jaxseq.interop.upgrading import upgrade_state

__all__ = ["from_torch", "load_state_dict", "save_state_dict", "state_dict", "upgrade_state"]
