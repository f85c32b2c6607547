"""Label every pixel with a U-Net: in noisy pictures, tell discs from squares of the same brightness."""

import numpy as np
import optax

import jaxcnn

CLASSES = ("background", "disc", "square")


def pictures(count, seed):
    """Images `(count, 24, 24, 1)` and a class for each pixel."""
    random, masks = np.random.default_rng(seed), np.zeros((count, 24, 24), np.int32)
    for label, norm in (1, 2), (2, np.inf):
        offsets = np.indices((24, 24)) - random.integers(4, 20, (count, 2, 1, 1))
        masks[np.linalg.norm(offsets, norm, axis=1) < random.uniform(3, 5, (count, 1, 1))] = label
    return ((masks > 0) + random.normal(0, 0.15, masks.shape))[..., None].astype("float32"), masks


def main(epochs=10):
    data = jaxcnn.data.from_arrays(*pictures(720, seed=0), test=pictures(64, seed=1), classes=CLASSES)
    model = jaxcnn.models.create("unet", num_classes=len(CLASSES), widths=(8, 16))
    run = jaxcnn.fit(
        model,
        data,
        lambda steps: optax.adam(optax.cosine_decay_schedule(2e-2, steps)),
        epochs=epochs,
        batch_size=16,
    )
    overlaps = np.array([row["iou"] for row in run.test.per_class])
    for name, overlap in zip(CLASSES, overlaps, strict=True):
        print(f"{name:10} intersection over union {overlap:.2f}")

    images, _ = pictures(4, seed=2)
    (mask,) = run.trained.masks(np.hstack(images), tile=24)  # a wider picture than any that it was trained on
    print(f"a mask of shape {mask.shape}, {(mask == 0).mean():.0%} of it background")
    return overlaps


if __name__ == "__main__":
    main()
