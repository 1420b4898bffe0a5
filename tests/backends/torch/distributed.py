"""Train a module that uses `to_torch`, alone and on two processes, and save the gradients of each step."""

import os
import socket
from datetime import timedelta

import pytensor.tensor as pt
import torch
from torch import distributed, nn

import ofg
from ofg.backends.torch import to_torch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3, dtype=torch.float64)
        self.scale = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.loss = to_torch(lambda z, scale, y: -ofg.log_softmax(z * scale, 1)[pt.arange(y.shape[0]), y].mean())

    def forward(self, x, y):
        return self.loss(self.linear(x), self.scale, y)


def train(wrap, rows, path):
    torch.manual_seed(0)
    model, x, y = wrap(Model()), torch.randn(8, 4, dtype=torch.float64), torch.randint(3, (8,))
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        model(x[rows], y[rows]).backward()
        gradients.append([parameter.grad.clone() for parameter in model.parameters()])
        optimizer.step()
    torch.save(gradients, path)


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    timeout = timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    train(nn.parallel.DistributedDataParallel, slice(rank, None, 2), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


def main(folder):
    to_torch(pt.exp)  # imports everything once, for both
    torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
    train(lambda model: model, slice(None), f"{folder}/alone.pt")
