"""Reading attributes from files and frames."""

import json
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import rankbench as rb

ROWS = [
    {"sku": "a", "tags": ["x", "y, z"], "price": 1.5, "title": "Red lamp", "image": [0.5, -1.0]},
    {"sku": "b", "tags": ["x"], "price": 3.5, "title": "Red red desk", "image": [0.0, 2.25]},
    {"sku": "c", "tags": [], "price": None, "title": None, "image": None},
    {"sku": "unsold", "tags": ["w"], "price": 99.0, "title": "Blue sofa", "image": [1.0, 1.0]},
]
COLUMNS = {"categorical": "tags", "numeric": "price", "text": "title", "vector": "image"}


@pytest.fixture
def data():
    return rb.Interactions.from_matrix(np.eye(4), item_ids="abcd")


@pytest.fixture
def read(data, tmp_path):
    def read_text(text, name="items.csv", /, **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return data.with_item_features(tmp_path / name, **options)

    return read_text


def convert_to_dict(features):
    return {
        one_id: {name: value for name, value in zip(features.names, row, strict=True) if value}
        for one_id, row in zip(features.ids, features.matrix.toarray().tolist(), strict=True)
        if row.count(0) < len(row)
    }


def get_notes(data):
    return " ".join(data.to_dataset().notes)


def write_rows(path):
    frame = pd.DataFrame(ROWS)
    if path.suffix == ".csv":
        frame.to_csv(path)  # with the index, and with lists as Python writes them
    elif path.suffix == ".parquet":
        pl.DataFrame(ROWS).write_parquet(path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, ROWS)))
    else:
        frame.set_index("sku").to_json(path, orient="index")
    return path


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl", ".json", "pandas", "polars"])
def test_every_format_gives_the_same_features(data, tmp_path, suffix):
    frames = {"pandas": pd.DataFrame, "polars": pl.DataFrame}
    source = frames[suffix](ROWS) if suffix in frames else write_rows(tmp_path / f"items{suffix}")
    result = data.with_item_features(source, **COLUMNS)
    common, rare = np.log(4 / 3) + 1, np.log(4 / 2) + 1  # the idf among a, b and c
    a, b = np.hypot(common, rare), np.hypot((twice := 1 + np.log(2)) * common, rare)
    expected = {
        "a": {"tags=x": 1, "tags=y, z": 1, "price": -1, "image[0]": 0.5, "image[1]": -1}
        | {"title:red": common / a, "title:lamp": rare / a},
        "b": {"tags=x": 1, "price": 1, "image[1]": 2.25}
        | {"title:red": twice * common / b, "title:desk": rare / b},
    }
    features = result.item_features
    assert convert_to_dict(features) == {k: pytest.approx(row) for k, row in expected.items()}
    assert (features.matrix.dtype, features.matrix.indices.dtype) == (np.float32, np.int32)
    assert features.names[features.slices["image"]] == ("image[0]", "image[1]")
    for note in ("a row for 3 of 4 items", "Ignored 1 id", "1 item has no value of 'price'"):
        assert note in get_notes(result)


def test_kinds_are_detected_and_reported(read):
    rows = [
        f"{n},{n % 2},B{n % 3},{n}.5,word{n} other{n},2020-01-{n + 1:02},u{n}" for n in range(12)
    ]
    rows[:4] = [f"{item}{row[1:]}" for item, row in zip("abcd", rows, strict=False)]
    result = read("\n".join(["id,shop_id,brand,price,title,added,url", *rows]))
    assert list(result.item_features.slices) == ["shop_id", "brand", "price", "title"]
    expected = "'shop_id', 'brand' as categorical; 'price' as numeric; 'title' as text; not 'added'"
    assert expected in get_notes(result)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("item,tag\na,x|y\nb,3\n", {}),
        ("item,tag\na,x\na,y\nb,3.0\na,x\nc,NULL\n,q\n", {}),
        ("Catalogue, 2024\n\ntag;item\n x | y ;a\n3;b\n", {"id": "item", "categorical": "tag"}),
        ('item,tag\na,"x, y"\nb,3\n', {"list_separator": ","}),
        ("item,tag\na,x|y\nb,3\nc,?\n", {"missing_values": "?"}),
        ('item,tag\na,"{x,y}"\nb,{3}\n', {"categorical": 2}),
        ('item,tag\na,"[[""x""], [""\\u0079""]]"\nb,[3]\n', {"categorical": "tag"}),
    ],
)
def test_spellings_of_categories(read, text, options):
    features = read(text, **{"categorical": "tag"} | options).item_features
    assert convert_to_dict(features) == {"a": {"tag=x": 1, "tag=y": 1}, "b": {"tag=3": 1}}


def test_typography_is_normalized_and_case_is_reported(read):
    data = read("item,tag\na,O\u2019Neil\nb,\uff2f'Neil\nc,O'NEIL\n", categorical="tag")
    assert convert_to_dict(data.item_features) == {
        "a": {"tag=O'Neil": 1},
        "b": {"tag=O'Neil": 1},
        "c": {"tag=O'NEIL": 1},
    }
    assert "'tag' has 1 value in several spellings" in get_notes(data)


def test_vector_of_quoted_numbers_is_detected(read):
    features = read('item,x\na,"[""0.5"", ""-1""]"\n').item_features
    assert convert_to_dict(features) == {"a": {"x[0]": 0.5, "x[1]": -1}}


def test_file_without_a_header_keeps_its_first_row(read):
    features = read("a::Book\nb::Movie\n", categorical=2).item_features
    assert convert_to_dict(features) == {"a": {"2=Book": 1}, "b": {"2=Movie": 1}}


def test_category_that_is_named_like_an_id_column_is_not_a_header(read):
    assert list(convert_to_dict(read("id,kind\na,Book\nb,Movie\n").item_features)) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "name", "options"),
    [
        ("a 1 2\nb 2\n", "items.txt", {"format": "lists"}),
        ('{"a": [1, 2], "b": [2]}', "items.json", {}),
        (
            "item_id:token\tattributes:token_seq\na\t1 2\nb\t2\n",
            "x.item",
            {"categorical": "attributes"},
        ),
    ],
)
def test_lists_by_id(read, text, name, options):
    expected = {"a": {"attributes=1": 1, "attributes=2": 1}, "b": {"attributes=2": 1}}
    assert convert_to_dict(read(text, name, **options).item_features) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": [1, 2], "b": [2],}', "line 1, column 23: invalid JSON .*trailing comma"),
        ('{\n"a": [1, 2,],\n"b": [2]\n}', "line 2, column 11: invalid JSON .*trailing comma"),
        ('{"a": {"kind": "x"},\n"b": {"kind": "y",}}', "line 2, .*trailing comma"),
        ('{"a": [1, 2],\n"b": [2]', "line 2, column 9: invalid JSON"),
    ],
)
def test_syntax_error_in_a_json_map_is_located(read, text, message):
    with pytest.raises(rb.InputError, match=message):
        read(text, "items.json")


def test_json_lines_that_start_with_a_list_are_not_a_map(read):
    text = '{"tags": ["x"], "item": "a"}\n{"tags": ["y"], "item": "b"}\n'
    features = read(text, "items.jsonl").item_features
    assert convert_to_dict(features) == {"a": {"tags=x": 1}, "b": {"tags=y": 1}}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("item,e_1,e_2,other\na,0.125,-2,x\nb,,3,y\n", {"vector": "e_*"}),
        ("a 0.125 -2\nb 0 3\n", {"vector": "*"}),
        ("item,e\na,[ 0.125 -2.   ]\nb,[0. 3.]\n", {"vector": "e"}),
    ],
)
def test_vectors_are_not_rescaled(read, text, options):
    matrix = read(text, **options).item_features.matrix
    assert matrix.toarray().tolist() == [[0.125, -2], [0, 3], [0, 0], [0, 0]]


def test_stored_lists_of_floats_are_matched_across_files_and_validated(data, tmp_path):
    frame = pl.DataFrame({"item": ["a", "b", "c"], "x": [[0.5, float("nan")], None, [1.0, 2.0]]})
    frame[:2].write_parquet(tmp_path / "part-1.parquet")
    frame[2:, ::-1].write_parquet(tmp_path / "part-2.parquet")
    features = data.with_item_features(tmp_path / "part-*.parquet", vector="x").item_features
    assert convert_to_dict(features) == {"a": {"x[0]": 0.5}, "c": {"x[0]": 1, "x[1]": 2}}
    for vector, message in ([1.0], "have 2 numbers"), ([1.0, 1e300], "a list of numbers"):
        invalid = frame.with_columns(x=pl.Series([[0.5, 0.5], vector, [1.0, 2.0]]))
        with pytest.raises(rb.InputError, match=f"row 2, column x: .* {message}"):
            data.with_item_features(invalid, vector="x")


def test_sparse_matrix_file_has_a_row_for_each_id(tmp_path):
    sparse.save_npz(tmp_path / "items.npz", sparse.csr_array([[0, 2.0], [-1, 0], [5, 5]]))
    data = rb.Interactions.from_matrix(np.eye(2)).with_item_features(tmp_path / "items.npz")
    assert data.item_features.matrix.toarray().tolist() == [[0, 2], [-1, 0]]


def test_matrix_in_python_is_matched_by_its_ids(data):
    result = data.with_item_features([[1, np.nan], [2, 3], [4, 4]], ids="caz", names=["x", "y"])
    assert convert_to_dict(result.item_features) == {"a": {"x": 2, "y": 3}, "c": {"x": 1}}
    assert "Ignored 1 id" in get_notes(result)
    assert result.with_item_features(None).to_dataset().item_attributes is None
    with pytest.raises(rb.InputError, match=r"shape \(3, 3\), but need a row for each of 4 ids"):
        data.with_user_features(np.eye(3))
    with pytest.raises(rb.InputError, match="None of ids is among the item ids"):
        data.with_item_features(np.eye(2), ids=[1, 2])


def test_integer_ids_match_their_spelling_as_floats(tmp_path):
    (tmp_path / "users.csv").write_text("customer,age\n0.0,20\n1.0,40\n")
    data = rb.Interactions.from_matrix(np.eye(2)).with_user_features(tmp_path / "users.csv")
    assert data.user_features.matrix.toarray().tolist() == [[-1], [1]]


def test_report_only_attribute_reaches_no_ranker(read):
    result = read("item,brand,origin\na,x,eu\nb,y,us\n", categorical="brand", report_only="origin")
    assert result.item_features.names == ("brand=x", "brand=y")
    origin = result.to_dataset().item_attributes.table.attributes["origin"]
    assert origin.labels.tolist() == ["eu", "us"]


def test_rare_values_are_dropped_and_outliers_are_clipped(read):
    text = "item,brand,price,same\na,x,1,7\nb,x,3,7\nc,y,,7\nd,x,1e9,8\n"
    data = read(text, categorical="brand", numeric=["price", "same"], min_count=2)
    space = data.item_features.space
    features = type(data.item_features)(type(space)(space.source, data.item_ids[:3]), data.item_ids)
    assert features.names == ("brand=x", "price", "same")
    assert features.matrix.toarray().tolist() == [[1, -1, 0], [1, 1, 0], [0, 0, 0], [1, 5, 0]]


def test_lists_with_another_separator_get_a_note(read):
    result = read("item\ttag\na\tx;y\nb\ty;x\nc\tx\nd\ty\n", categorical="tag")
    assert "set data.item_features.list_separator: ';'" in get_notes(result)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("item,x\nq,1\n", {}, r"No id in .* ids such as 'q', and the data has ids such as 'a'"),
        ("item,x\na,1\nb,2\na,3\n", {"numeric": "x"}, "line 4, column x: '3' differs from"),
        ("item,x\na,1\nb,$2\n", {"numeric": "x"}, r"line 3, column x: '\$2' is not a number"),
        ("item,x\na,1\nb,1e300\n", {"numeric": "x"}, "line 3.* exceeds the limit"),
        ("item;x\na;1.234\nb;5\n", {"numeric": "x"}, "Set data.item_features.decimal"),
        ("item,x\na,[1 2]\nb,[1 2]\nc,[1]\n", {"vector": "x"}, "line 4.* does not have 2 numbers"),
        ("item,x\na,[1 2]\nb,[1 ... 2]\n", {"vector": "x"}, "line 3.* is not a list of numbers"),
        ("item,x\na,[1 2]\na,[1 3]\n", {"vector": "x"}, "line 3.* differs from"),
        ("item,brand\na,x\n", {"text": "brnd"}, "item_features.text names. Did you mean 'brand'"),
        ("item,x\na,1\n", {"vector": "e*"}, r"no column that matches 'e\*'"),
        ("item,x\na,1\n", {"numeric": "x", "text": 2}, "selects the column 'x' twice"),
        ("item,x\na,1\n", {"numeric": "x", "text": "x"}, "already listed under numeric"),
        ("item,x\na,1\n", {"categories": "x"}, "Did you mean 'categorical'"),
        ("item\na\nb\n", {}, "no usable column besides the ids"),
        ("item,x\n", {"numeric": "x"}, "has no rows"),
        ("item,x\n", {}, "has no rows"),
        ("", {}, "is empty"),
    ],
)
def test_invalid_input_is_located(read, text, options, message):
    with pytest.raises(rb.InputError, match=message):
        read(text, **options)


def test_invalid_value_of_an_unmatched_id_is_ignored(read):
    assert read("item,x\na,1\nq,soon\nb,2\n", numeric="x").item_features.matrix.nnz == 2


def test_only_text_needs_scikit_learn(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.feature_extraction.text", None)
    assert read("item,x\na,red lamp\n", categorical="x").item_features.names == ("x=red lamp",)
    with pytest.raises(rb.InputError, match=r"needs scikit-learn.*\[features\]"):
        read("item,x\na,red lamp\n", text="x")
