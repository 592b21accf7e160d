"""Pretrained models as Hugging Face has them, against PyTorch: through `torch.compile`, and exported to a .pt2 file."""

import argparse
import copy
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import tandem as td
from tandem.backends.protocol import Stats
from tandem.runtime.runner import make_options
from tandem.tools.verify import default_tolerance, relative_error


def images(config: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Smooth, as photographs are."""
    return {"pixel_values": torch.nn.functional.interpolate(torch.randn(batch, 3, 14, 14), 224, mode="bicubic")}


def texts(config: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Each row has three more tokens of padding than the one before."""
    mask = torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(1000, config.vocab_size, (batch, length)), "attention_mask": mask.long()}


@dataclass(frozen=True)
class Subject:
    repository: str
    kind: Any
    inputs: Callable[[Any, int, int], dict[str, torch.Tensor]]

    def model(self, configurations: Path | None = None) -> Any:
        """With a folder of configurations, the weights are seeded."""
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(Path(configurations or "", self.repository).as_posix())
        config.use_cache = False
        if configurations:
            return self.kind.from_config(config, dtype=torch.float32).eval()
        return self.kind.from_pretrained(self.repository, config=config, dtype=torch.float32).eval()


SUBJECTS = {
    "resnet18": Subject("microsoft/resnet-18", transformers.AutoModelForImageClassification, images),
    "resnet50": Subject("microsoft/resnet-50", transformers.AutoModelForImageClassification, images),
    "vit": Subject("google/vit-base-patch16-224", transformers.AutoModelForImageClassification, images),
    "bert": Subject("google-bert/bert-base-uncased", transformers.AutoModel, texts),
    "distilgpt2": Subject("distilbert/distilgpt2", transformers.AutoModelForCausalLM, texts),
    "smollm2": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, texts),
}


class Positional(torch.nn.Module):
    """For the ONNX exporter, which passes every argument by position. It gives the first output."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def export(model: Any, inputs: dict[str, torch.Tensor], path: Path) -> None:
    """For batches of up to 4, and texts of any length."""
    axes = [torch.export.Dim("batch", max=4), torch.export.Dim.DYNAMIC]
    shapes = {name: dict(enumerate(axes[: 1 if x.ndim > 2 else 2])) for name, x in inputs.items()}
    torch.export.save(torch.export.export(model, (), inputs, dynamic_shapes=shapes), path)


def compiled(model: Any, inputs: dict[str, torch.Tensor], device: str, dtype: str) -> tuple[Any, Stats]:
    reports: list[Stats] = []
    torch.compiler.reset()
    if device.startswith("cuda") and torch.cuda.is_available():
        model, inputs = copy.deepcopy(model).to(device), {name: x.to(device) for name, x in inputs.items()}
    options: Any = {"device": device, "dtype": dtype, "report": reports.append}
    first = torch.compile(model, backend="tandem", fullgraph=True, options=options)(**inputs)[0]
    (stats,) = reports
    return first.cpu().numpy(), stats


def exported(model: Any, inputs: dict[str, torch.Tensor], device: str, dtype: str) -> tuple[Any, Stats]:
    with tempfile.TemporaryDirectory() as folder:
        export(model, inputs, path := Path(folder, "model.pt2"))
        loaded = td.load(path, device=device, dtype=dtype)
    return next(iter(loaded(**inputs).values())).numpy(), loaded.stats


ROUTES = {"compile": compiled, "export": exported}


@torch.no_grad()
def compare(model: Any, subject: Subject, route: str, device: str, dtype: str) -> tuple[float, float, Stats]:
    """The error of the first output, and the most that it may be. In bf16 that is at least 1.5 times PyTorch's own."""
    torch.manual_seed(0)
    inputs, limit = subject.inputs(model.config, 2, 19), default_tolerance(make_options(dtype, None))
    expected = model(**inputs)[0].numpy()
    if dtype == "bf16":
        narrow = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
        theirs = copy.deepcopy(model).bfloat16()(**narrow)[0].float().numpy()
        limit = max(limit, 1.5 * relative_error(theirs, expected))
    actual, stats = ROUTES[route](model, inputs, device, dtype)
    return relative_error(np.asarray(actual), expected), limit, stats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=[*SUBJECTS])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=[*ROUTES])
    parser.add_argument("--devices", nargs="+", default=["opencl", "sim"])
    parser.add_argument("--dtypes", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--seeded", type=Path, metavar="FOLDER", help="with OWNER/REPO/config.json; needs no network")
    given, missed = parser.parse_args(), 0
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for name in given.models:
        model = SUBJECTS[name].model(given.seeded)
        for case in itertools.product(given.routes, given.devices, given.dtypes):
            start = time.perf_counter()
            error, limit, stats = compare(model, SUBJECTS[name], *case)
            cycles = f"{stats.cycles:,} cycles, {stats.utilization:.0%} busy" if stats.cycles else ""
            figures = f"error {error:.1e} of {limit:.1e}  {time.perf_counter() - start:4.0f} s  {cycles}"
            print(f"{name:<11}{' '.join(case):<21}{figures}", flush=True)
            missed += not error <= limit
    sys.exit(f"{missed} are over their limits" if missed else 0)


if __name__ == "__main__":
    main()
