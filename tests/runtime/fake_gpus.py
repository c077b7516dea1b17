"""Stands in for torch's GPUs and streams, with tensors whose memory is the host's."""

from types import SimpleNamespace

import torch

from sparsetir.runtime import views


class FakeTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    @property
    def device(self):
        return self.place

    def record_stream(self, stream):
        self.streams.add(stream)


class FakeGpus:
    """``stream`` is the current stream's handle. The current device is always the first."""

    def __init__(self):
        self.uploads, self.stream = [], 0

    def tensor(self, array, index):
        tensor = torch.tensor(array).as_subclass(FakeTensor)
        tensor.place, tensor.streams = torch.device("cuda", index), set()
        return tensor

    def installed(self, monkeypatch):
        def upload(array, device):
            self.uploads.append(self.tensor(array, torch.device(device).index))
            return self.uploads[-1]

        replacements = {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "current_stream": lambda device: self.stream,
            "_exchange_device": lambda index: 0,
            "_maybe_exchange_device": lambda index: 0,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, False)
        monkeypatch.setattr(
            views, "_as_tensor", lambda array: SimpleNamespace(to=lambda to: upload(array, to))
        )
        return self
