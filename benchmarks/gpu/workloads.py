"""What runs on a GPU. Every `Ragged` has a `max_length`."""

from functools import partial

from benchmarks.workloads import Workload

_bounded = partial(Workload, bounded=True)
_bert_sized = partial(_bounded, "encoder", width=768, heads=12, layers=6, dtype="bfloat16")

WORKLOADS = {
    "lstm-sentences": _bounded("lstm"),
    "gru-sentences": _bounded("gru"),
    "lstm-sentences-big": _bounded("lstm", batch=512, width=512),
    "lstm-speech": _bounded("lstm", "speech", batch=16, width=128, layers=1),
    "lstm-speech-big": _bounded("lstm", "speech", batch=32, width=512),
    "encoder-sentences": _bounded("encoder"),
    "encoder-sentences-big": _bert_sized(batch=512),
    "encoder-proteins-big": _bert_sized("proteins"),
}
