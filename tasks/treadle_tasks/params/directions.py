"""Which way a metric is better, as far as its name tells."""

import re
from typing import Literal

_SCORES = {
    *("accuracy", "acc", "r2", "f1", "fbeta", "fscore", "auc", "auroc", "auprc", "ap", "map"),
    *("precision", "recall", "sensitivity", "specificity", "iou", "miou", "jaccard", "dice"),
    *("mcc", "kappa", "pearson", "spearman", "bleu", "rouge", "ndcg", "mrr", "psnr", "ssim"),
    *("reward", "correct"),
}
_ERRORS = {
    *("loss", "error", "err", "rmse", "mse", "mae", "mape", "smape", "nll", "perplexity", "ppl"),
    *("ece", "brier", "wer", "cer", "fid", "lpips"),
}
# With one of these, the name is of something derived from the metric.
_TURNS = {"neg", "negative", "minus", "inverse", "gap", "drop", "diff", "delta", "std", "gain"}


def direction(name: str) -> Literal["min", "max"] | None:
    """`max` for a name such as val_accuracy, `min` for one such as dice_loss, else None."""
    found = words(name)
    if found & _TURNS:
        return None
    return "min" if found & _ERRORS else "max" if found & _SCORES else None


def words(name: str) -> set[str]:
    """The parts of a name such as val/top5_acc, valAcc1 or val_mIoU, in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    parts = set(re.split(r"[^a-z0-9]+", f"{name} {spaced}".lower()))
    return parts | {part.rstrip("0123456789") for part in parts}
