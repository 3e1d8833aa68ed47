"""cuBLAS and CUDA's device copy on a case's inputs, through PyTorch where it is installed."""

from . import cases
from .timing import seconds_within


class Cuda:
    def __init__(self, torch, device="cuda"):
        self.torch, self.device = torch, device
        torch.backends.cuda.matmul.allow_tf32 = False
        self.chip = torch.cuda.get_device_name()
        self.description = f"PyTorch {torch.__version__} on {self.chip}, TF32 off"

    def measure(self, case):
        torch = self.torch
        tensors = [torch.from_numpy(operand).to(self.device) for operand in cases.operands(case)]
        if case.kind == "copy":
            sources, out = [tensors[0], tensors[0].clone()], torch.zeros_like(tensors[0])
        function = torch.nn.functional.linear if case.function == "linear" else torch.matmul

        def call(i):
            return out.copy_(sources[i % 2]) if case.kind == "copy" else function(*tensors)

        seconds = seconds_within(0.05, call, torch.cuda.synchronize)
        rows = case.sampled_rows
        sample = call(1).reshape(-1, case.n)[rows.start :: rows.step].float().cpu().numpy()
        return {"seconds": seconds, "sample": sample, "way": "CUDA"}


def open_cuda():
    """None without PyTorch or a CUDA device."""
    try:
        import torch
    except ImportError:
        return None
    return Cuda(torch) if torch.cuda.is_available() else None
