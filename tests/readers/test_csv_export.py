import csv
import io

import pandas as pd

from factorflow.readers.formats.csv_export import export_csv


def test_export_csv_escapes_formulas_and_keeps_numbers():
    ids = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "Zoë", "a;=1+1"]
    frame = pd.DataFrame({"=id": pd.Categorical(ids), "rating": -1.5, "k": pd.array([20, None] * 4)})
    text = export_csv(frame).decode("utf-8-sig")
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header == ["'=id", "rating", "k"]
    assert [row[0] for row in rows] == [f"'{text}" for text in ids[:6]] + ids[6:]
    assert text.splitlines()[1] == '"\'=1+1",-1.5,20'
    assert '"a;=1+1"' in text
