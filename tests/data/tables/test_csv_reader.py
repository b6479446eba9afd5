import numpy as np
import pytest

from sufl_jax.data import load
from sufl_jax.data.samples import read_samples
from sufl_jax.data.tables.columns import classify_column

BASE_CSV = "size,weight,kind\n1.5,1200,café\n-2.25,3,007\n4,5,\n"
DIALECTS = {
    "clean": BASE_CSV,
    "semicolons": BASE_CSV.replace(",", ";").replace(".", ","),
    "tabs": BASE_CSV.replace(",", "\t"),
    "spaces": BASE_CSV.replace(",", " , "),
    "crlf": BASE_CSV.replace("\n", "\r\n"),
    "cr": BASE_CSV.replace("\n", "\r"),
    "case": BASE_CSV.replace("kind", "KIND"),
    "title": "Sizes by kind, 2026\nkind,,\n\n" + BASE_CSV,
    "empty rows": BASE_CSV.replace("\n", "\n\n,,\n  \n"),
    "trailing separators": BASE_CSV.replace("\n", ",,\n"),
    "thousands": BASE_CSV.replace("1200", '"1,200"'),
    "row numbers": ",size,weight,kind\n0,1.5,1200,café\n1,-2.25,3,007\n2,4,5,\n",
    "label first": "kind,size,weight\ncafé,1.5,1200\n007,-2.25,3\n,4,5\n",
}


def load_csv(tmp_path, text, file_encoding="utf-8", **options):
    (tmp_path / "t.CSV").write_bytes(text.encode(file_encoding))
    return load(tmp_path / "t.CSV", split=False, **{"label": "kind"} | options)


@pytest.mark.parametrize("file_encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialects_give_the_same_table(tmp_path, dialect, file_encoding):
    data = load_csv(tmp_path, DIALECTS[dialect], file_encoding)
    assert data.x_train.tolist() == [[1.5, 1200], [-2.25, 3]]
    assert data.y_train.tolist() == ["café", "007"]
    assert data.x_unlabeled.tolist() == [[4, 5]]
    assert data.columns == ("size", "weight")


@pytest.mark.parametrize("seed", range(3))
def test_round_trip(tmp_path, seed):
    x = np.random.default_rng(seed).lognormal(0, 10, (30, 4))
    rows = "".join(",".join(map(str, [*row, i % 2])) + "\n" for i, row in enumerate(x))
    assert np.allclose(load_csv(tmp_path, "a,b,c,d,kind\n" + rows).x_train, x, rtol=1e-9, atol=0)


def test_text_columns_are_dropped_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="'id' is not numeric"):
        data = load_csv(tmp_path, "id,a,ok,kind\nr1,1,TRUE,cafe\u0301\nr2,2,FALSE,café\n")
    assert (data.columns, data.x_train.tolist()) == (("a", "ok"), [[1, 1], [2, 0]])
    assert data.y_train.tolist() == ["café", "café"]


def test_header_is_detected_when_most_rows_are_unlabeled(tmp_path):
    data = load_csv(tmp_path, "kind,a,b\nx,1,2\n" + ",3,4\n" * 2000 + "y,5,6\n")
    assert (data.y_train.tolist(), len(data.x_unlabeled)) == (["x", "y"], 2000)


@pytest.mark.parametrize(
    ("text", "message", "option", "first_row"),
    [
        ("a;kind\n1,234;x\n", "1,234 is ambiguous", {"decimal": ","}, [1.234]),
        ("a,kind\n1,NA\n2,x\n", "label 'NA' is ambiguous", {"unlabeled": "NA"}, [2]),
        ("a,kind\n1,NA\n2,x\n", "label 'NA' is ambiguous", {"unlabeled": ""}, [1]),
        ("id,a,kind\n1b,1,x\n", "line 2: column 'id' contains '1b'", {"ignore": ["ID"]}, [1]),
        ("a,Class\n1,x\n", "column 'kind'", {"label": "class"}, [1]),
    ],
)
def test_ambiguous_input_raises_unless_an_option_resolves_it(
    tmp_path, text, message, option, first_row
):
    with pytest.raises(ValueError, match=message):
        load_csv(tmp_path, text)
    assert load_csv(tmp_path, text, **option).x_train[0].tolist() == first_row


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("a,kind\n", "no rows"),
        ("a,b,kind\n1,2,x\n\n3,,y\n", "line 4: column 'b' is empty"),
        ("a,b,kind\n1,2,x\n3", "line 3: column 'b' is empty"),
        ("a,kind\n1,x\n2,y\n3,5,y\n", "line 4"),
        ("a,a,kind\n1,2,x\n", "exactly one column named 'a'"),
        ("a,kind\n1,Cat\n2,cat\n", "one class"),
        ("a,kind\n1,1\n2,1.0\n", "one class"),
        ("a,kind\ninf,x\n", "not a finite number"),
    ],
)
def test_invalid_table_raises(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load_csv(tmp_path, text)


@pytest.mark.parametrize("label", ["≥50", "猫", "é", "µ", "Ω", "да", "€"])
@pytest.mark.parametrize("rows", [1, 2, 5, 40])
def test_valid_utf8_is_decoded_as_utf8(tmp_path, label, rows):
    data = load_csv(tmp_path, "a,b,kind\n" + f"−3.25,1e−2,{label}\n" * rows)
    assert (data.y_train[0], data.x_train[0].tolist()) == (label, [-3.25, 0.01])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "UTF8", "gbk", "shift_jis", "utf-16-le"])
def test_explicit_encoding_is_used(tmp_path, encoding):
    assert load_csv(tmp_path, "kind,a\n猫,1\n", encoding, encoding=encoding).y_train == ["猫"]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("a,kind\n1,x\n".encode("utf-16-le"), None),
        ("a,kind\n1,あ、\n".encode("shift_jis"), None),
        (b"\xef\xbb\xbfa,kind\n1,caf\xe9\n", None),
        (b"a,kind\n1,caf\xe9\n", "utf-8"),
        (b"a,kind\n1,x\n", "klingon"),
        (b"a,kind\n1,x\n", "hex"),
    ],
)
def test_undecodable_text_raises(tmp_path, content, encoding):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match="--encoding"):
        load(tmp_path / "t.csv", label="kind", encoding=encoding)


SHUFFLED = np.array([907, 12, 455, 3, 78, 1200, 64, 31, 500, 222])


@pytest.mark.parametrize(
    ("names", "values", "expected"),
    [
        (["n", "year"], np.arange(10.0) + 1000, True),
        (["n"], np.arange(10, 0, -1, dtype=np.uint8), True),
        (["n"], np.array([1, 2, 3, 7, 8, 9, 20, 21, 22]), True),
        (["id", "ID", "user_id", "patientId", "Sample No.", "index", "nr", "#"], SHUFFLED, True),
        (["row", "id_patient", "RowNumber", "Unnamed: 0"], SHUFFLED, True),
        (
            ["acid", "humid", "width", "body mass index", "no of rooms", "row width"],
            SHUFFLED,
            False,
        ),
        (["id"], SHUFFLED % 3, False),
        (["id"], SHUFFLED / 7, False),
        (["id"], SHUFFLED.astype(str), False),
        (["n"], np.arange(5), False),
        (["time"], 1_700_000_000 + 60 * np.arange(10), False),
        (["time"], 1_700_000_000.5 + np.arange(10), False),
        (["rooms"], np.arange(20) // 2, False),
    ],
)
def test_row_number_detection(names, values, expected):
    assert [
        name for name in names if (classify_column(name, values) == "row number") != expected
    ] == []


def test_row_number_column_is_dropped_unless_in_keep(tmp_path):
    rows = "".join(f"{n},{2.25 + 7 * n % 5},{n // 5}\n" for n in range(10))
    text, path = "id,time,kind\n" + rows, str(tmp_path / "t.CSV")
    with pytest.warns(UserWarning, match="'id' is a row index.*--keep id"):
        data = load_csv(tmp_path, text)
    assert (data.columns, data.x_train[0].tolist()) == (("time",), [2.25])
    with pytest.warns(UserWarning, match="--keep id"):
        assert read_samples(path, label="kind").columns == ("time",)
    assert load_csv(tmp_path, text, keep=["ID"]).columns == ("id", "time")
    assert read_samples(path, shape=(1,), columns=("id",)).x[:, 0].tolist() == [*range(10)]
