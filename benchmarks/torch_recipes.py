"""`python -m benchmarks.torch_recipes RECIPE FOLDER MODE`: three of `configs/`, in PyTorch.

Each follows its config. `segmentation` takes CamVid, in folders `{train,val,test}/{images,masks}`.
MODE is `channels-last`, or `compiled`, which is that with `torch.compile` around the training batches.
"""

import gzip
import sys
import tomllib
from pathlib import Path

import numpy as np
import torch
from torch import nn

VOID = 11  # CamVid's label after its last class


def accuracy(said, true) -> str:
    return f"{(said == true).float().mean():.2%}"


def mean_iou(said, true) -> str:
    counts = torch.bincount((true * VOID + said)[true != VOID], minlength=VOID**2).view(VOID, VOID)
    return f"mean IoU {(counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).mean():.3f}"


def with_dice(logits, masks):
    counted = (masks != VOID)[:, None]
    said, labels = logits.softmax(1) * counted, masks.clamp(max=VOID - 1)[:, None]
    overlap = torch.zeros(VOID).index_add(0, labels.ravel(), said.gather(1, labels).ravel())
    true = torch.bincount(masks.ravel(), minlength=VOID + 1)[:VOID]
    dice = (2 * overlap / (said.sum((0, 2, 3)) + true))[true > 0].mean()
    return nn.functional.cross_entropy(logits, masks, ignore_index=VOID) + 1 - dice


def train(model, optimizers, batches, steps, splits, config, loss=None, metric=accuracy) -> None:
    loss = loss or nn.CrossEntropyLoss(label_smoothing=config["train"]["label_smoothing"])
    model.to(memory_format=torch.channels_last)
    forward = torch.compile(model, dynamic=False) if config["mode"] == "compiled" else model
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
    def score(split):
        model.eval()
        said = [model(x.contiguous(memory_format=torch.channels_last)).argmax(1) for x, _ in splits[split]]
        return metric(torch.cat(said), torch.cat([y for _, y in splits[split]]))

    for _ in range(epochs):
        model.train()
        for x, y in batches():
            model.zero_grad()
            loss(forward(x.contiguous(memory_format=torch.channels_last)), y).backward()
            for stepped in *optimizers, *schedules:
                stepped.step()
        print("validation", score("validation"))
    print("test", score("test"))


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


def adamw(backbone, rest: nn.Module, config) -> torch.optim.Optimizer:
    rates = config["optimizer"]
    groups = [{"params": backbone, "lr": rates["backbone_learning_rate"]}, {"params": rest.parameters()}]
    return torch.optim.AdamW(groups, rates["learning_rate"], weight_decay=rates["weight_decay"], fused=True)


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
    optimizer = adamw([p for name, p in model.named_parameters() if "fc." not in name], model.fc, config)
    splits = {split: list(loader(split)) for split in ("validation", "test")}
    train(model, [optimizer], lambda: batches, len(batches), splits, config)


class Decoder(nn.Module):
    """That of `jaxcnn.models.decoder`, with its head, for a backbone's maps at strides 2 to 32."""

    def __init__(self, channels: list[int], widths=(256, 128, 64, 32)) -> None:
        def conv_norm(inputs, outputs, window):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, window, 1, window // 2, bias=False), nn.BatchNorm2d(outputs)
            )

        super().__init__()
        self.levels = nn.ModuleList(
            nn.ModuleList(
                [conv_norm(coarse, width, 1), conv_norm(fine, width, 1), conv_norm(width, width, 3)]
            )
            for coarse, fine, width in zip([channels[-1], *widths], channels[-2::-1], widths, strict=False)
        )
        self.head = nn.ConvTranspose2d(widths[-1], VOID, 2, stride=2)

    def forward(self, maps):
        x = maps[-1]
        for (narrow, skip, mix), fine in zip(self.levels, maps[-2::-1], strict=True):
            x = mix((skip(fine) + nn.functional.interpolate(narrow(x), scale_factor=2)).relu_()).relu_()
        return self.head(x)


def segmentation(folder: Path, config) -> None:
    import timm
    from PIL import Image
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    backbone = timm.create_model(
        f"hf-hub:{config['model']['pretrained']}", pretrained=True, features_only=True
    )
    decoder, settings = (
        Decoder(backbone.feature_info.channels()),
        timm.data.resolve_model_data_config(backbone),
    )
    height, width = config["data"]["size"]
    changes = [
        v2.RandomResizedCrop(
            (height, width),
            (1 - config["augment"]["crop"], 1),
            (width / height * 3 / 4, width / height * 4 / 3),
        ),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(*[config["augment"]["jitter"]] * 3),
    ]

    def loader(split, *changes):
        paths = (sorted((folder / split / part).iterdir()) for part in ("images", "masks"))
        examples = [
            (tv_tensors.Image(Image.open(image)), tv_tensors.Mask(np.array(Image.open(mask), np.int64)))
            for image, mask in zip(*paths, strict=True)
        ]
        prepare = v2.Compose(
            [*changes, v2.ToDtype(torch.float32, True), v2.Normalize(settings["mean"], settings["std"])]
        )

        def collate(batch):
            return torch.utils.data.default_collate([prepare(*example) for example in batch])

        size, is_training = config["train"]["batch_size"], bool(changes)
        return torch.utils.data.DataLoader(
            examples, size, is_training, collate_fn=collate, drop_last=is_training
        )

    batches, splits = (
        loader("train", *changes),
        {"validation": list(loader("val")), "test": list(loader("test"))},
    )
    model, optimizer = nn.Sequential(backbone, decoder), adamw(backbone.parameters(), decoder, config)
    train(model, [optimizer], lambda: batches, len(batches), splits, config, with_dice, mean_iou)


if __name__ == "__main__":
    recipe, path, mode = sys.argv[1:]
    text = (Path(__file__).parent.parent / f"configs/{recipe}.toml").read_text("utf-8")
    recipes = {"fashion_mnist": fashion_mnist, "finetune": finetune, "segmentation": segmentation}
    recipes[recipe](Path(path), tomllib.loads(text) | {"mode": mode})
