"""The `jaxseq` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import jax

from jaxseq.train import report
from jaxseq.train.config import Format, load_config
from jaxseq.train.errors import UserError
from jaxseq.train.folder import RunFolder
from jaxseq.train.predictor import load_run
from jaxseq.train.readers import Example
from jaxseq.train.streaming import answer_in_chunks
from jaxseq.train.writing import discard_output, json_line, printable, replace_file


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "jaxseq"))
    try:
        with warnings.catch_warnings():
            # A cache that is damaged, or on a full disk, costs only the time to compile.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
            arguments.command(arguments)
    except _ReaderLeft:
        pass
    except (UserError, OSError) as error:
        return _fail(str(error), 1)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _fail("out of memory; try a smaller model, `train.batch_size` or longest text.", 1)
    except KeyboardInterrupt:
        return _fail("interrupted.", 130)
    return 0


class _ReaderLeft(Exception):
    """The program that reads a command's results, such as `head`, has seen enough."""


def _fail(message: str, status: int) -> int:
    print("jaxseq:", printable(message), file=sys.stderr)
    return status


def _print(text: str) -> None:
    """Prints a result at once, so that a failure to write it is the command's failure."""
    if sys.stdout is None:
        raise UserError("standard output is closed.")
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        discard_output()
        if isinstance(error, BrokenPipeError):
            raise _ReaderLeft from None
        raise UserError(f"standard output: cannot write to it: {error.strerror}.") from None


def _train(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    cluster = arguments.coordinator, arguments.processes, arguments.process_id
    if cluster != (None, None, None):
        _join_hosts(*cluster)
    from jaxseq.train.loop import train  # Orbax and Matplotlib would slow the other commands.

    train(config, RunFolder(arguments.out or Path("runs", Path(arguments.config).stem)))


def _join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if coordinator is None or processes is None or process_id is None:
        raise UserError("--coordinator, --processes and --process-id go together.")
    if not 0 <= process_id < processes:
        raise UserError("--process-id must be at least 0, and less than --processes.")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator {coordinator}: expected HOST:PORT.")
    # This service catches SIGTERM and leaves it to the program to ask whether one came.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator, processes, process_id, coordinator_bind_address=coordinator
    )


def _evaluate(arguments: argparse.Namespace) -> None:
    metrics = load_run(arguments.run).evaluate(
        arguments.file,
        file_format=arguments.format,
        by_label=arguments.by_label,
        confusion=arguments.confusion,
    )
    rows = metrics.pop("by_label", None)
    _print(json_line(metrics) + ("" if rows is None else report.table(rows)))


def _predict(arguments: argparse.Namespace) -> None:
    predictor = load_run(arguments.run)

    def answer(examples: list[Example]) -> None:
        pairs = zip(examples, predictor.answer(examples, arguments.top_k), strict=True)
        _print("".join(json_line({"line": example.line} | row) for example, row in pairs))

    answer([])  # A bad --top-k is refused before any input is awaited.
    answer_in_chunks(arguments.file, predictor.task, arguments.format, answer)


def _export(arguments: argparse.Namespace) -> None:
    if arguments.model.suffix.lower() != ".onnx":
        raise UserError(f"{arguments.model}: the name of the model must end with .onnx.")
    try:
        proto = load_run(arguments.run).export()
    except ModuleNotFoundError as error:
        raise UserError(
            f"export needs `{error.name}`; install jaxseq with its `onnx` extra."
        ) from None
    replace_file(arguments.model, proto.SerializeToString())
    inputs = ", ".join(x.name for x in proto.graph.input)
    _print(printable(f"Wrote {arguments.model}, with inputs {inputs}.") + "\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxseq", description="Train and use sequence models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a model, or resume training it")
    train.add_argument("config", help="a TOML file, or a shipped config's name, such as quickstart")
    train.add_argument("--out", metavar="RUN", help="the run's folder (default: runs/CONFIG)")
    train.add_argument(
        "--set",
        metavar="KEY=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="such as data.train=FILE",
    )
    hosts = train.add_argument_group("several hosts, which share the run's folder")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    hosts.add_argument("--processes", metavar="N", type=int)
    hosts.add_argument("--process-id", metavar="I", type=int)
    train.set_defaults(command=_train)

    evaluate = commands.add_parser("evaluate", help="print a run's metrics on a labelled file")
    predict = commands.add_parser("predict", help="print a JSON line for each example of a file")
    for reader, command in (evaluate, _evaluate), (predict, _predict):
        reader.add_argument("run", help="a run's folder")
        reader.add_argument("file", nargs="?", default="-", help="(default: standard input)")
        reader.add_argument("--format", choices=get_args(Format)[1:], help="(default: by suffix)")
        reader.set_defaults(command=command)
    evaluate.add_argument("--by-label", action="store_true", help="add a table of scores by label")
    evaluate.add_argument("--confusion", metavar="FILE.png", help="draw the confusion matrix")
    predict.add_argument(
        "--top-k", metavar="N", type=int, help="add a classifier's N likeliest labels"
    )

    export = commands.add_parser("export", help="write a run's model and vocabularies as ONNX")
    export.add_argument("run", help="a run's folder")
    export.add_argument("model", type=Path, help="the .onnx file to write")
    export.set_defaults(command=_export)
    return parser
