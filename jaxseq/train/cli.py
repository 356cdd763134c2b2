"""The `jaxseq` command."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import jax

from jaxseq.train.config import Format, load_config
from jaxseq.train.errors import UserError
from jaxseq.train.folder import RunFolder
from jaxseq.train.predictor import load_run
from jaxseq.train.readers import read_examples


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "jaxseq"))
    try:
        arguments.command(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print("jaxseq:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxseq: interrupted.", file=sys.stderr)
        return 130
    return 0


def _train(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    cluster = arguments.coordinator, arguments.processes, arguments.process_id
    if cluster != (None, None, None):
        if None in cluster:
            raise UserError("--coordinator, --processes and --process-id go together.")
        jax.distributed.initialize(*cluster, coordinator_bind_address=arguments.coordinator)
    from jaxseq.train.loop import train  # Orbax and Matplotlib would slow the other commands.

    train(config, RunFolder(arguments.out or Path("runs", Path(arguments.config).stem)))


def _evaluate(arguments: argparse.Namespace) -> None:
    predictor = load_run(arguments.run)
    examples = read_examples(arguments.file, predictor.task.config, file_format=arguments.format)
    print(json.dumps(predictor.score(examples)))


def _predict(arguments: argparse.Namespace) -> None:
    predictor = load_run(arguments.run)
    config = predictor.task.config
    examples = read_examples(arguments.file, config, labelled=False, file_format=arguments.format)
    for example, prediction in zip(examples, predictor.run(examples), strict=True):
        row = {"line": example.line, "tokens": example.tokens, "prediction": prediction}
        if config.task == "seq2seq":
            row["cut_short"] = len(prediction) == config.model.max_output_length
        print(json.dumps(row, ensure_ascii=False))


def _export(arguments: argparse.Namespace) -> None:
    if arguments.model.suffix.lower() != ".onnx":
        raise UserError(f"{arguments.model}: the name of the model must end with .onnx.")
    try:
        proto = load_run(arguments.run).export()
    except ModuleNotFoundError as error:
        raise UserError(
            f"export needs `{error.name}`; install jaxseq with its `onnx` extra."
        ) from None
    arguments.model.write_bytes(proto.SerializeToString())
    print(f"Wrote {arguments.model}, with inputs {', '.join(x.name for x in proto.graph.input)}.")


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

    for name, command, purpose in (
        ("evaluate", _evaluate, "print a run's metrics on a labelled file"),
        ("predict", _predict, "print a JSON line for each example of a file"),
    ):
        reader = commands.add_parser(name, help=purpose)
        reader.add_argument("run", help="a run's folder")
        reader.add_argument("file", nargs="?", default="-", help="(default: standard input)")
        reader.add_argument("--format", choices=get_args(Format)[1:], help="(default: by suffix)")
        reader.set_defaults(command=command)

    export = commands.add_parser("export", help="write a run's model and vocabularies as ONNX")
    export.add_argument("run", help="a run's folder")
    export.add_argument("model", type=Path, help="the .onnx file to write")
    export.set_defaults(command=_export)
    return parser
