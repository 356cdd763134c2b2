"""Every row of the benchmark, and who runs in it."""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.gpu import workloads as gpu
from benchmarks.workloads import Workload

OURS, SORTED = "jaxseq", "hand-sorted"
CUDNN = f"{OURS} cuDNN"

# By name: a function of `benchmarks.contenders`, from `(workload, train)` to a `Runner` or `None`.
Contenders = dict[str, str]
PYTORCH = {"PyTorch padded": "pytorch.padded", "PyTorch packed": "pytorch.packed"}
PEERS = PYTORCH | {
    "Flax": "flax_nnx.padded",
    "Keras": "keras_jax.padded",
    "ONNX Runtime": "ort.from_pytorch",
}
INTERFACES = {
    f"{OURS} {name}": f"ours.{function}"
    for name, function in {
        "padded": "padded",
        "packed": "packed",
        "NNX": "module",
        "Linen": "linen",
        "eager": "eager",
        "hand-built": "hand_built",
        "vmap": "mapped",
        "exported": "exported",
    }.items()
}


class Row(NamedTuple):
    suite: str
    workload: Workload
    contenders: Contenders
    modes: tuple[str, ...] = ("infer", "train")
    arguments: tuple[str, ...] = ()
    rounds: int = 5


_LSTM, _ENCODER = Workload("lstm"), Workload("encoder")
_ONE_WAY = Workload("lstm", layers=1, bidirectional=False)
_RACE = {
    "lstm-sentences": _LSTM,
    "gru-sentences": Workload("gru"),
    "lstm-speech": Workload("lstm", "speech", batch=16, width=128, layers=1),
    "encoder-sentences": _ENCODER,
    "encoder-proteins": Workload("encoder", "proteins", batch=16),
    "lstm-full": replace(_ONE_WAY, corpus="full"),
}
_VARIANTS = {
    "width-32": {"width": 32},
    "width-1024": {"width": 1024, "batch": 16, "layers": 1},
    "batch-1": {"batch": 1},
    "batch-2048": {"batch": 2048, "width": 64, "layers": 1},
    "outlier": {"corpus": "outlier", "batch": 32, "width": 96},
    "nearly-empty": {"batch": 8, "capacity_factor": 30},
    "uniform": {"corpus": "uniform", "batch": 24, "width": 160},
    "bimodal": {"corpus": "bimodal", "batch": 40, "width": 192, "layers": 1},
    "dropout": {"dropout": 0.1},
    "bfloat16": {"dtype": "bfloat16", "batch": 32, "layers": 1},
}
_OPERATIONS = [f"pool {mode}" for mode in ("sum", "mean", "max", "last")]
_OPERATIONS += ["softmax", "reverse", "concat", "slice", "expand", "conv", "reshape", "mask"]
_OPERATIONS += ["enumerate", "erase", "scatter"]


def _job(name: str, workload: Workload, *modes: str, rounds: int = 3) -> Row:
    contenders = {OURS: f"jobs_ours.{name}", "PyTorch": f"jobs_pytorch.{name}"}
    return Row("jobs", workload, contenders, modes or ("infer",), rounds=rounds)


def _model(job: str, workload: Workload, peer: str = "Transformers", mode: str = "infer") -> Row:
    in_onnx = {"ONNX Runtime": "models_peers.embed_in_onnx"} if job == "embed" else {}
    contenders = {OURS: f"models_ours.{job}"} | in_onnx | {peer: f"models_peers.{job}"}
    return Row("models", workload, contenders, (mode,), rounds=3)


def _speech_rows() -> dict[str, Row]:
    conv = {"PyTorch": "speech_pytorch.conv", "Flax": "speech_jax.flax_conv"}
    scans = {
        "lax.scan": "speech_jax.sequential_scan",
        "lax.associative_scan": "speech_jax.associative_scan",
    }
    ctc = {"PyTorch": "speech_pytorch.ctc", "optax": "speech_jax.optax_ctc"}
    ours, rows = {OURS: "speech_jax.ragged"}, {}
    for name, kind, peers in (
        ("conv-strided", "strided", conv),
        ("conv-depthwise", "depthwise", conv),
        ("linear-scan", "scan", {"PyTorch": "speech_pytorch.scan"} | scans),
        ("ctc-loss", "ctc", ctc),
    ):
        workload = Workload(kind, "speech", batch=16)
        # The peers take seconds over a depthwise gradient, so that more rounds would add minutes.
        rows[name] = Row("speech", workload, ours | peers, rounds=1 if kind == "depthwise" else 3)
        tenths = ours | {"itself, in ten calls": "speech_jax.in_tenths"}
        larger = replace(workload, batch=160, width=64)
        rows[f"{name}-10x"] = Row("speech", larger, tenths, ("train",), rounds=1)
    contenders = {
        OURS: "speech_jax.wav2vec2",
        "Transformers, one by one": "speech_pytorch.wav2vec2_one_by_one",
        "Transformers, padded": "speech_pytorch.wav2vec2_padded",
    }
    rows["wav2vec2"] = Row("speech", Workload("wav2vec2", "speech", batch=4), contenders, rounds=1)
    return rows


def _rows() -> dict[str, Row]:
    ours, rows = {OURS: "ours.function"}, {}
    for name, workload in _RACE.items():
        others = (
            INTERFACES
            if name in ("lstm-sentences", "encoder-sentences")
            else {x: INTERFACES[x] for x in (f"{OURS} padded", f"{OURS} hand-built")}
        )
        rows[name] = Row("race", workload, ours | others | PEERS | {SORTED: "pytorch.hand_sorted"})
    wide = {
        f"{x.kind}-{name}": replace(x, **change)
        for x in (_LSTM, _ENCODER)
        for name, change in _VARIANTS.items()
    }
    wide |= {"rnn-sentences": Workload("rnn"), "decoder-sentences": Workload("decoder", batch=32)}
    wide["encoder-full"] = replace(_ENCODER, corpus="full")
    rows |= {name: Row("wide", workload, ours | PEERS, rounds=3) for name, workload in wide.items()}
    rows["custom-cell"] = Row("wide", _ONE_WAY, {OURS: "ours.custom_cell"} | PEERS, rounds=3)
    for name, workload in (("lstm", _LSTM), ("encoder", _ENCODER)):
        rows[f"{name}-vs-torch.compile"] = Row(
            "wide", workload, ours | {"torch.compile": "pytorch.compiled"}, rounds=3
        )
        half = replace(workload, width=1024, layers=1, dtype="bfloat16")
        rows[f"{name}-bfloat16-width-1024"] = Row(
            "wide", half, ours | {"itself, in float32": "ours.in_float32"}, rounds=3
        )
    rows |= {
        "greedy-decoding": _job("decode", Workload("decoder", batch=16)),
        "beam-decoding": _job("beam", Workload("decoder", batch=4)),
        "streaming-step": _job("stream", Workload("lstm", batch=1, bidirectional=False)),
        "crf-17-tags": _job("crf", replace(_LSTM, width=17), "infer", "train"),
        "unpad-and-pad": _job("convert", _LSTM),
        "batching-an-epoch": _job("batcher", replace(_LSTM, batch=3200)),
        "tagger-epoch": _job("tagger", _LSTM, "train", rounds=1),
    }
    rows["map-nearly-empty"] = Row(
        "jobs",
        replace(_ENCODER, capacity_factor=16),
        {OURS: "ours.token_wise", "itself, in a snug buffer": "ours.token_wise_snug"},
    )
    for dtype in "float32", "bfloat16":
        workload = replace(_ENCODER, dtype=dtype)
        rows[f"minilm-embed-{dtype}"] = _model("embed", workload, "sentence-transformers")
    workload = replace(_ENCODER, batch=32, dropout=0.1)
    rows["minilm-fine-tune"] = _model("fine_tune", workload, mode="train")
    for batch in 1, 16:
        rows[f"smollm2-generate-{batch}"] = _model("generate", Workload("decoder", batch=batch))
    contenders = {OURS: "operations.ragged", "padded JAX": "operations.padded"}
    for name in _OPERATIONS:
        for batch in (64, 640):
            rows[f"{name}, batch {batch}"] = Row(
                "operations", replace(_LSTM, batch=batch), contenders, ("infer",), (name,), 11
            )
    return rows | {f"gpu-{name}": _on_gpu(workload) for name, workload in gpu.WORKLOADS.items()}


def _on_gpu(workload: Workload) -> Row:
    """PyTorch's recurrent layers, packed or padded, are cuDNN's there."""
    contenders = {OURS: "ours.function", f"{OURS} padded": "ours.padded"}
    if workload.dtype == "bfloat16":
        contenders |= {CUDNN: "ours.cudnn", "PyTorch by hand": "pytorch_varlen.encoder"}
    peers = PYTORCH | {"Flax": PEERS["Flax"], SORTED: "pytorch.hand_sorted"}
    return Row("gpu", workload, contenders | peers)


ROWS = _rows() | _speech_rows()
