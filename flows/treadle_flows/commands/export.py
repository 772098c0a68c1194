"""`treadle export`."""

from treadle_flows.promotion.choice import chosen_model


def main(*, output: str = "models/model.pt2", model: str | None = None) -> None:
    """Write a model, with its preprocessing, as a torch.export program that runs without Treadle.

    Parameters
    ----------
    output
        The file to write.
    model
        champion, a version or a path. By default the champion, or with none the workspace's model.
    """
    with chosen_model(model) as files:
        from treadle_tasks.usage.export import export

        export(files.load(use_gpu=False), output)
    print(f"Wrote {output}. Load it with torch.export.load({output!r}).module().")
