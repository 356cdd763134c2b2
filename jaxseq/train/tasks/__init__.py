"""The tasks that plug into the loop."""

from jaxseq.train.tasks.base import Answer, Task
from jaxseq.train.tasks.classification import Classification
from jaxseq.train.tasks.seq2seq import Seq2Seq
from jaxseq.train.tasks.tagging import Tagging

TASKS: dict[str, type[Task]] = {
    "tagging": Tagging,
    "classification": Classification,
    "seq2seq": Seq2Seq,
}

__all__ = ["TASKS", "Answer", "Task"]
