"""A config's training, dev and test examples."""

import hashlib
import json
import random
from collections.abc import Collection

from jaxseq.train.config import Config
from jaxseq.train.errors import UserError
from jaxseq.train.readers import Example, read_examples, read_held_out

SPLITS = "train", "dev", "test"


def read_splits(config: Config, trained: Collection[str] = ()) -> dict[str, list[Example]]:
    """Reads every file. With no dev file, a seeded share of the training texts is held out.

    `trained` has the labels of the run that is being resumed, which were accepted when it began.
    """
    paths = {name: getattr(config.data, name) for name in SPLITS}
    if not paths["train"]:
        raise UserError("`data.train` is empty; it must name a file.")
    splits = {"train": read_examples(paths["train"], config, trained=trained)}
    if not (labels := {label for example in splits["train"] for label in example.labels}):
        raise UserError(f"{paths['train']}: none of its examples has a label.")
    for name in filter(paths.get, ("dev", "test")):
        splits[name] = read_held_out(paths[name], config, labels)
    if "dev" not in splits:
        # Examples with the same text stay together, or the dev set would be in the training set.
        keys = [repr(example.tokens) for example in splits["train"]]
        if len(texts := list(dict.fromkeys(keys))) < 2:
            raise UserError(f"{paths['train']}: too few examples to hold some out; set `data.dev`.")
        count = min(max(round(config.data.dev_fraction * len(texts)), 1), len(texts) - 1)
        held = set(random.Random(config.train.seed).sample(texts, count))
        pairs = list(zip(keys, splits["train"], strict=True))
        splits["train"] = [example for key, example in pairs if key not in held]
        splits["dev"] = [example for key, example in pairs if key in held]
    return splits


def checksums(splits: dict[str, list[Example]]) -> dict[str, str]:
    """Identifies each split by its tokens and labels, however its file was saved."""
    sums = {name: hashlib.sha256() for name in SPLITS}
    for name, examples in splits.items():
        for example in examples:
            sums[name].update(json.dumps([example.sentences, example.labels]).encode())
    return {f"data.{name}": digest.hexdigest() for name, digest in sums.items()}
