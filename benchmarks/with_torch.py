"""PyTorch's DistributedDataParallel with Gloo and the data in memory, in an environment of its own."""

import itertools

import numpy as np
import peer
import torch
import work
from torch import distributed, nn


class ChannelsLast(nn.Module):
    """Flattens in Keras's order, which for this memory format copies nothing."""

    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def layers_of(name):
    def dense(*widths):
        pairs = itertools.pairwise(widths)
        return [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))][:-1]

    def conv(*channels):
        # The same function as ReLU and then pooling, on a quarter of the values.
        return [nn.Conv2d(*channels, 3), nn.MaxPool2d(2), nn.ReLU()]

    if name != "cnn":
        return dense(784, *work.WIDTHS[name], 10)
    body = [nn.Unflatten(1, (1, 28, 28)), *conv(1, 32), *conv(32, 64), ChannelsLast()]
    return [*body, *dense(1600, 128, 10)]


@torch.no_grad()
def build(name):
    """With the first weights of `work.build`."""
    model, rng = nn.Sequential(*layers_of(name)), np.random.default_rng(work.SEED)
    for layer in (each for each in model if hasattr(each, "weight")):
        axes = (2, 3, 1, 0) if layer.weight.ndim == 4 else (1, 0)
        as_in_keras = layer.weight.permute(axes)
        as_in_keras.copy_(torch.from_numpy(work.first_kernel(rng, tuple(as_in_keras.shape))))
        layer.bias.zero_()
    return model.to(memory_format=torch.channels_last)


def worker(args):
    torch.set_num_threads(peer.threads(work.WORKERS))
    torch.set_flush_denormal(True)
    address = f"tcp://127.0.0.1:{args.ports[0]}"
    distributed.init_process_group("gloo", address, rank=args.rank, world_size=work.WORKERS)
    model = nn.parallel.DistributedDataParallel(
        build(args.model),
        gradient_as_bucket_view=True,
        static_graph=True,
        batched_grad_copy=True,
    )
    # ZeroRedundancyOptimizer is slower here, even on the wide model.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-7, fused=True)
    plan = work.PLANS[args.model]
    clock, losses, right = work.Clock(plan), [], 0
    batches = peer.batches(args.data, args.rank, work.WORKERS)
    for step in range(1, plan.warm + plan.timed + 1):
        x, y = map(torch.from_numpy, next(batches))
        optimizer.zero_grad()
        logits = model(x / 255)
        loss = nn.functional.cross_entropy(logits, y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        right += (logits.argmax(1) == y).sum().item()
        clock.mark(step)
    if args.rank == 0:
        clock.write(args.scratch, np.mean(losses), memory_mb=work.memory_mb())
    distributed.destroy_process_group()


if __name__ == "__main__":
    peer.on_each_rank(worker)
