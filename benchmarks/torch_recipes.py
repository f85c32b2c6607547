"""`python -m benchmarks.torch_recipes RECIPE FOLDER`: three of `configs/`, in channels-last PyTorch.

The first two follow their configs. `segmentation` is the usual recipe of segmentation_models_pytorch, which
it needs, for CamVid in folders `{train,val,test}/{images,masks}`.
"""

import gzip
import sys
import tomllib
from pathlib import Path

import numpy as np
import torch
from torch import nn


def train(model, optimizers, batches, steps, splits, config) -> None:
    model.to(memory_format=torch.channels_last)
    epochs, linear = config["train"]["epochs"], config["optimizer"].get("schedule") == "linear"
    shape = {
        "pct_start": config["optimizer"].get("warmup", 0.1),
        "anneal_strategy": "linear" if linear else "cos",
    }
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(
            o, [group["lr"] for group in o.param_groups], epochs * steps, cycle_momentum=False, **shape
        )
        for o in optimizers
    ]

    @torch.inference_mode()
    def accuracy(split):
        model.eval()
        hits = [
            model(x.contiguous(memory_format=torch.channels_last)).argmax(1) == y for x, y in splits[split]
        ]
        return torch.cat(hits).float().mean()

    for _ in range(epochs):
        model.train()
        for x, y in batches():
            model.zero_grad()
            logits = model(x.contiguous(memory_format=torch.channels_last))
            nn.functional.cross_entropy(
                logits, y, label_smoothing=config["train"]["label_smoothing"]
            ).backward()
            for stepped in *optimizers, *schedules:
                stepped.step()
        print(f"validation {accuracy('validation'):.2%}")
    print(f"test {accuracy('test'):.2%}")


def fashion_mnist(folder: Path, config) -> None:
    def read(name, header):
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes())[header:], np.uint8))

    (x, y), (test_x, test_y) = (
        (
            (read(f"{split}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353,
            read(f"{split}-labels-idx1-ubyte.gz", 8).long(),
        )
        for split in ("train", "t10k")
    )
    count, size = round(len(x) * (1 - config["data"]["validation"])), config["train"]["batch_size"]
    makers = {
        "conv": lambda features, window, use_bias: nn.LazyConv2d(features, window, padding=1, bias=use_bias),
        "batch_norm": nn.LazyBatchNorm2d,
        "relu": lambda: nn.ReLU(inplace=True),
        "max_pool": lambda window: nn.MaxPool2d(window),
        "flatten": nn.Flatten,
        "dropout": lambda rate: nn.Dropout(rate),
        "dense": lambda: nn.LazyLinear(10),
    }
    model = nn.Sequential(*(makers[layer.pop("type")](**layer) for layer in config["model"]["layers"]))
    model(x[:2])
    model.to(memory_format=torch.channels_last)

    # PyTorch's Muon takes matrices, so it gets a view of each hidden kernel.
    hidden, matrices = [p for p in model.parameters() if p.ndim == 4][1:], []
    for kernel in hidden:
        matrices.append(matrix := nn.Parameter(kernel.detach().permute(0, 2, 3, 1).flatten(1)))
        kernel.register_post_accumulate_grad_hook(
            lambda k, matrix=matrix: setattr(matrix, "grad", k.grad.permute(0, 2, 3, 1).flatten(1))
        )
    rest = [p for p in model.parameters() if all(p is not kernel for kernel in hidden)]
    rate, decay = config["optimizer"]["learning_rate"], config["optimizer"]["weight_decay"]
    muon = torch.optim.Muon(matrices, rate, decay, 0.9, adjust_lr_fn="match_rms_adamw")

    def batches():
        for rows in torch.randperm(count)[: count // size * size].view(-1, size):
            yield torch.where(torch.rand(size, 1, 1, 1) < 0.5, x[rows].flip(-1), x[rows]), y[rows]

    pairs = {"validation": (x[count:], y[count:]), "test": (test_x, test_y)}
    splits = {name: list(zip(a.split(size), b.split(size), strict=True)) for name, (a, b) in pairs.items()}
    train(model, [muon, torch.optim.AdamW(rest, rate, fused=True)], batches, count // size, splits, config)


def finetune(folder: Path, config) -> None:
    import timm
    from torchvision.datasets import ImageFolder

    model = timm.create_model(f"hf-hub:{config['model']['pretrained']}", pretrained=True)
    settings = timm.data.resolve_model_data_config(model)

    def loader(split, **augment):
        images = ImageFolder(folder / split, timm.data.create_transform(**settings, **augment))
        return torch.utils.data.DataLoader(
            images, config["train"]["batch_size"], bool(augment), drop_last=bool(augment)
        )

    crop, jitter = config["augment"]["crop"], config["augment"]["jitter"]
    batches = loader("train", is_training=True, scale=(1 - crop, 1), color_jitter=jitter)
    model.reset_classifier(len(batches.dataset.classes))
    rates, backbone = config["optimizer"], [p for name, p in model.named_parameters() if "fc." not in name]
    groups = [{"params": backbone, "lr": rates["backbone_learning_rate"]}, {"params": model.fc.parameters()}]
    optimizer = torch.optim.AdamW(
        groups, rates["learning_rate"], weight_decay=rates["weight_decay"], fused=True
    )
    splits = {split: list(loader(split)) for split in ("validation", "test")}
    train(model, [optimizer], lambda: batches, len(batches), splits, config)


def segmentation(folder: Path, config, epochs=10, size=8) -> None:
    import segmentation_models_pytorch as smp
    from PIL import Image

    void = count = 11  # CamVid's void is the label after the last class
    mean, std = torch.tensor([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)]).view(2, 1, 3, 1, 1) * 255

    def read(split):
        x, y = (
            torch.tensor(np.array([Image.open(path) for path in sorted((folder / split / part).iterdir())]))
            for part in ("images", "masks")
        )
        return (x.permute(0, 3, 1, 2) - mean) / std, y.long()

    @torch.inference_mode()
    def scores(x, y):
        model.eval()
        said = torch.cat([model(batch).argmax(1) for batch in x.split(size)])
        counts = torch.bincount((y * count + said)[y != void], minlength=count**2).view(count, count)
        overlaps = counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())
        return f"mean IoU {overlaps.mean():.3f}, {counts.trace() / counts.sum():.1%} of pixels"

    encoder = "tu-" + config["model"]["pretrained"].removeprefix("timm/")
    model = smp.Unet(encoder, encoder_weights=True, classes=count).to(memory_format=torch.channels_last)
    (x, y), validation = read("train"), read("val")
    steps, dice = len(x) // size, smp.losses.DiceLoss("multiclass", ignore_index=void)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * steps)
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(len(x))[: steps * size].view(-1, size):
            flip = torch.rand(size, 1, 1) < 0.5
            images = torch.where(flip[:, None], x[rows].flip(-1), x[rows])
            masks = torch.where(flip, y[rows].flip(-1), y[rows])
            model.zero_grad()
            logits = model(images.contiguous(memory_format=torch.channels_last))
            loss = nn.functional.cross_entropy(logits, masks, ignore_index=void) + dice(logits, masks)
            loss.backward()
            optimizer.step()
            schedule.step()
        print("validation", scores(*validation))
    print("test", scores(*read("test")))


if __name__ == "__main__":
    recipe, path = sys.argv[1:]
    text = (Path(__file__).parent.parent / f"configs/{recipe}.toml").read_text("utf-8")
    recipes = {"fashion_mnist": fashion_mnist, "finetune": finetune, "segmentation": segmentation}
    recipes[recipe](Path(path), tomllib.loads(text))
