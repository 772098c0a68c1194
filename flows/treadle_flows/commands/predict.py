"""`treadle predict`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from treadle_flows.promotion.choice import chosen_model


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
    learnt: Annotated[list[str] | None, Parameter(negative="")] = None,
    converted: Annotated[list[str] | None, Parameter(negative="")] = None,
    refit: Annotated[bool, Parameter(negative="")] = False,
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
    learnt
        For your own model, a file to add to data.learnt. May be repeated.
    converted
        For your own model, a file to add to data.converted. May be repeated.
    refit
        For your own model, let the DataModule fit a scaler or the like to this input.
    """
    reading = {"encoding": encoding, "sheet": sheet, "decimal": decimal, "date_order": date_order}
    with chosen_model(model) as files:
        from treadle_tasks.usage.prediction import predict

        rows = predict(files.load(), input, output, learnt or (), converted or (), refit, **reading)
    print(f"Wrote {rows:,} predictions to {output}.")
