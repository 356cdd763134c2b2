"""Answers a file of any length in constant memory, and a pipe as its lines arrive."""

from collections.abc import Callable

from jaxseq.train.errors import UserError
from jaxseq.train.readers import Example, check_all, stream_examples
from jaxseq.train.tasks import Task

_MOST_EXAMPLES, _MOST_CHARACTERS = 2048, 1_000_000


def answer_in_chunks(
    path: str, task: Task, file_format: str | None, answer: Callable[[list[Example]], None]
) -> None:
    """Calls `answer` with a chunk of examples when it is full, or when the input pauses or ends."""
    chunk: list[Example] = []
    size = 0

    def flush() -> None:
        nonlocal chunk, size
        examples, chunk, size = chunk, [], 0
        if examples:
            answer(examples)

    try:
        for example in stream_examples(
            path,
            task.config,
            labelled=False,
            file_format=file_format,
            trained=task.trained_labels,
            before_waiting=flush,
        ):
            check_all(path, [example], task.inputs.check)
            chunk.append(example)
            size += sum(len(x) + 1 + sum(map(len, x)) for x in example.sentences)
            if len(chunk) == _MOST_EXAMPLES or size >= _MOST_CHARACTERS:
                flush()
    except UserError:
        flush()  # Every example above a bad line is answered, however the input was chunked.
        raise
    flush()
