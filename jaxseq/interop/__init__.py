"""PyTorch weights, in and out. Nothing here imports torch or unpickles."""

from jaxseq.interop.modules import from_torch
from jaxseq.interop.state import load_state_dict, save_state_dict, state_dict

__all__ = ["from_torch", "load_state_dict", "save_state_dict", "state_dict"]
