"""The command line: configs, readers, tasks, one training loop, and run folders."""

from jaxseq.train.predictor import Predictor, load_run

__all__ = ["Predictor", "load_run"]
