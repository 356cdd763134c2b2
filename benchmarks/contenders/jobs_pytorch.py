"""The jobs of `jobs_ours`, as people write them in PyTorch."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils import rnn

from benchmarks.contenders.pytorch import DEVICE, build_module, pack, pad, tensor, waited
from benchmarks.workloads import Runner, Workload, mask_of


def decode(workload: Workload, train: bool, beam_size: int = 1) -> Runner:
    """PyTorch's decoder has no cache, so each step runs the whole prefix."""
    decoder = build_module(workload).eval()
    table, head = map(tensor, workload.vocabulary())

    @torch.inference_mode()
    def run(memory: Any, padding: Any) -> Any:
        rows = torch.arange(len(memory), device=DEVICE)
        tokens, memory, padding = (
            x.repeat_interleave(beam_size, 0) for x in (rows[:, None], memory, padding)
        )
        scores = torch.full((len(rows), beam_size), -torch.inf, device=DEVICE)
        scores[:, 0] = 0
        for time in range(1, 33):
            future = torch.ones(time, time, dtype=torch.bool, device=DEVICE).triu(1)
            y = decoder(
                table[tokens], memory, future, memory_key_padding_mask=padding, tgt_is_causal=True
            )
            extended = scores.view(-1, 1) + (y[:, -1] @ head).log_softmax(1)
            scores, chosen = extended.view(len(rows), -1).topk(beam_size)
            parents = (rows[:, None] * beam_size + chosen // len(table)).ravel()
            tokens = torch.cat([tokens[parents], (chosen % len(table)).view(-1, 1)], 1)
        return tokens[:, 1:] if beam_size == 1 else scores

    return Runner(
        [waited(run, tensor(x), tensor(~mask_of(n))) for x, n in workload.batches()],
        torch.Tensor.cpu,
    )


beam = partial(decode, beam_size=4)


def stream(workload: Workload, train: bool) -> Runner:
    step = torch.inference_mode()(build_module(workload).eval().__call__)
    state = tuple(torch.zeros(2, workload.layers, workload.batch, workload.width, device=DEVICE))
    return Runner(
        [waited(step, tensor(x[:, :1]), state) for x, _ in workload.batches()], lambda y: y[0].cpu()
    )


def crf(workload: Workload, train: bool) -> Runner:
    moves = tensor(workload.weight("moves", (workload.width,) * 2)).requires_grad_(train)

    def run(x: Any, mask: Any) -> Any:
        best, tags = x.max(2)
        gold = (best * mask).sum() + (moves[tags[:, :-1], tags[:, 1:]] * mask[:, 1:]).sum()
        paths = x[:, 0]
        for time in range(1, x.shape[1]):
            paths = torch.where(
                mask[:, time, None], (paths[:, :, None] + moves).logsumexp(1) + x[:, time], paths
            )
        loss = gold - paths.logsumexp(1).sum()
        return torch.autograd.grad(loss, moves)[0] if train else loss

    return Runner(
        [waited(run, tensor(x), tensor(mask_of(n))) for x, n in workload.batches()],
        torch.Tensor.cpu,
    )


def convert(workload: Workload, train: bool) -> Runner:
    calls = [
        waited(lambda *x: pad(pack(*x)), tensor(x), torch.tensor(n)) for x, n in workload.batches()
    ]
    return Runner(calls, torch.Tensor.cpu)


def batcher(workload: Workload, train: bool) -> Runner:
    examples = list(map(torch.tensor, workload.token_lists()))
    collate = partial(rnn.pad_sequence, batch_first=True)
    loader = torch.utils.data.DataLoader(examples, 64, shuffle=True, collate_fn=collate)
    return Runner([lambda: list(loader)])


class _Tagger(torch.nn.Module):
    def __init__(self, task: Any) -> None:
        super().__init__()
        self.config = config = task.config.model
        sizes = {name: len(x) for name, x in task.vocabularies.items()}
        half = config.character_features // 2
        self.words = torch.nn.Embedding(sizes["tokens"], config.embedding_features)
        self.characters = torch.nn.Embedding(sizes["characters"], half)
        self.speller = torch.nn.LSTM(half, half, bidirectional=True)
        self.encoder = torch.nn.LSTM(
            config.embedding_features + 2 * half,
            config.features // 2,
            config.num_layers,
            bidirectional=True,
        )
        self.drop = torch.nn.Dropout(config.dropout_rate)
        self.head = torch.nn.Linear(config.features, sizes["labels"])

    def forward(self, words: Any, characters: Any) -> Any:
        _, (spelled, _) = self.speller(characters._replace(data=self.characters(characters.data)))
        known = torch.rand(words.data.shape, device=DEVICE) > self.config.token_dropout_rate
        x = self.drop(torch.cat([self.words(words.data * known), *spelled], 1))
        return self.head(self.drop(self.encoder(words._replace(data=x))[0].data))


def tagger(workload: Workload, train: bool) -> Runner | None:
    from benchmarks.contenders.jobs_ours import load_treebank

    if (loaded := load_treebank()) is None:
        return None
    task, examples = loaded
    model = _Tagger(task).to(DEVICE)
    config = task.config.train
    rows = list(map(task.inputs.encode, examples))
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, fused=True)
    words = torch.tensor(np.concatenate([row["tokens"] for row in rows])).long()
    tags = torch.tensor(np.concatenate([task.targets(x)["labels"] for x in examples])).long()
    spellings = [torch.tensor(word) for row in rows for word in row["characters"]]
    sentences = torch.arange(len(words)).split([len(row["tokens"]) for row in rows])

    def run(order: Any) -> None:
        for batch in order.split(config.batch_size):
            places = rnn.pack_sequence([sentences[i] for i in batch.tolist()], enforce_sorted=False)
            characters = rnn.pack_sequence(
                [spellings[i] for i in places.data.tolist()], enforce_sorted=False
            )
            logits = model(
                places._replace(data=words[places.data]).to(DEVICE), characters.to(DEVICE)
            )
            loss = torch.nn.functional.cross_entropy(logits, tags[places.data].to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_gradient_norm)
            optimizer.step()
            loss.item()

    run(torch.arange(3 * config.batch_size))
    return Runner([lambda: run(torch.randperm(len(rows)))], warm_up=slice(0))
