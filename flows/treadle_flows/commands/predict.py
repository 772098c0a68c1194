"""`treadle predict`."""

from typing import Literal

from treadle_flows.promotion.choice import resolve_model


def main(
    input: str,
    /,
    *,
    output: str = "predictions.csv",
    model: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["day_first", "month_first"] | None = None,
) -> None:
    """Write a table with a model's predictions for new inputs, in their order.

    Parameters
    ----------
    input
        A file, a folder or an s3:// prefix, of the kind that the model was trained on.
    output
        The table to write: .csv, .tsv, .parquet or .xlsx.
    model
        champion, a version or a path. By default the champion, or with none the workspace's model.
    encoding
        For a table, in place of data.encoding.
    sheet
        For a table, in place of data.sheet.
    decimal
        For a table, in place of data.decimal.
    date_order
        For a table, in place of data.date_order.
    """
    path, description = resolve_model(model)
    print(f"Using {description}.")

    from treadle_tasks.usage.prediction import predict

    reading = {"encoding": encoding, "sheet": sheet, "decimal": decimal, "date_order": date_order}
    print(f"Wrote {predict(path, input, output, **reading):,} predictions to {output}.")
