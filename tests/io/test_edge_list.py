import gzip
import io

import numpy as np
import pytest
import scipy.sparse

from sparsetir import InputError
from sparsetir.io import load_graph
from sparsetir.io._table.reader import Table

EDGES = [(0, 1, 0.5), (1, 4, 1234.25), (3, 0, -2)]
ROWS = "0,1,0.5\n1,4,1234.25\n3,0,-2\n"
SPACED, TABBED, SEMICOLONS = (ROWS.replace(",", separator) for separator in " \t;")
HEADER = "source,target,weight\n"


def entries(matrix):
    coo = matrix.tocoo()
    return list(zip(coo.row.tolist(), coo.col.tolist(), coo.data.tolist(), strict=True))


def rows(form):
    return "".join(form.format(*edge) + "\n" for edge in EDGES)


def savetxt(**options):
    text = io.StringIO()
    np.savetxt(text, EDGES, **options)
    return text.getvalue()


# What stands above the edges, and the edges.
SPELLINGS = {
    "commas": ("", ROWS),
    "spaces": ("", SPACED),
    "tabs": ("", TABBED),
    "tabs and spaces": ("", rows("  {}  {}\t\t{} ")),
    "semicolons": ("", SEMICOLONS),
    "bars": ("", rows("{} | {} | {}")),
    "space after comma": ("Source , Target , Weight\n", ROWS.replace(",", ", ")),
    "decimal commas": ("Quelle;Ziel;Gewicht\n", SEMICOLONS.replace(".", ",")),
    "decimal commas and spaces": ("", SPACED.replace(".", ",")),
    "quoted decimal commas": (HEADER, rows('{},{},"{}"').replace(".", ",")),
    "quotes": ('"source","target","weight"\n', rows('"{}","{}","{}"')),
    "quotes and spaces": ("", rows('"{}" , "{}" , "{}"')),
    "quotes between spaces": ("", rows('"{}"  "{}" "{}"')),
    "single quotes": ("'to','from','w'\n", rows("'{1}','{0}','{2}'")),
    "comments": ("# a, b\n% 1 2 3\n// c\n", rows("{} {} {} # 7 8\n  # 5 6 7")),
    "empty rows": ("\n,,\n", ROWS.replace("\n", "\n\n  \n,,\n")),
    "title": ("Links from one paper to another, 2024\n\n", SPACED),
    "title of three words": ("Cora citation graph\n", SPACED),
    "title with a quote": ('The "big graph\n', ROWS),
    "details": ("sep=,\nMy graph,,\nExported,2024-01-05,\nRows:,3,\n,,\n" + HEADER, ROWS),
    "details without header": ("Exported 2024-01-05 12:30\nNodes: 5 Edges: 3\n", SPACED),
    "other order": ("WEIGHT,DST,SRC\n", rows("{2},{1},{0}")),
    "names with spaces": ("Target Node\tSource Node\tEdge Weight\n", rows("{1}\t{0}\t{2}")),
    "letters": ("i j v\n", SPACED),
    "header in a comment": ("# ToNodeId\tFromNodeId\tWeight\n", rows("{1}\t{0}\t{2}")),
    "comment below that header": ("% to from w\n% by me\n", rows("{1} {0} {2}")),
    "row numbers": (",a,b,c\n", rows("7,{},{},{}")),
    "gephi": ("Source,Target,Type,Id,Label,Weight\n", rows('{},{},Directed,7,"é, #1",{}')),
    "text with spaces": ("note\tfrom\tto\tweight\n", rows("New York\t{}\t{}\t{}")),
    "empty columns around": ("", rows(",{},{},{},")),
    "target first, in phrases": ("target node source node edge weight\n", rows("{1} {0} {2}")),
    "target first, then words": ("Links\ntarget source edge weight (km)\n", rows("{1} {0} {2}")),
    "header with a label": ("# Columns: dst src weight\n", rows("{1} {0} {2}")),
    "times by name": ("src dst unix time weight\n", rows("{} {} 1600000000 {}")),
    "pandas's index and column numbers": (",0,1,2\n", rows("7,{},{},{}")),
    "konect with times": ("% asym multisigned\n", rows("{} {} {} 1600000000")),
    "savetxt": ("", savetxt()),
    "networkx": ("", rows("{} {} {{'weight': {}}}")),
    "networkx with numpy": ("", rows("{} {} {{'weight': np.float64({})}}")),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_does_not_matter(load, spelling, monkeypatch):
    top, body = SPELLINGS[spelling]
    matrix = load(top + body, "a.txt")
    assert isinstance(matrix, scipy.sparse.csr_array)
    assert (matrix.shape, matrix.dtype, matrix.indices.dtype) == ((5, 5), np.float64, np.int32)
    assert entries(matrix) == EDGES

    # In a long file, only the first lines are read one by one.
    calls, by_line = [], Table._parse_by_line
    monkeypatch.setattr(Table, "_parse_by_line", lambda *args: calls.append(1) or by_line(*args))
    assert entries(load(top + body * 1024, "a.txt") / 1024) == EDGES
    assert len(calls) <= 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_bytes_do_not_matter(load, encoding, ending, pack):
    for text in (ROWS.rstrip(), "Erdös\n" + HEADER + ROWS):
        assert entries(load(pack(text.replace("\n", ending).encode(encoding)), "A.CSV")) == EDGES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 2", [(1, 2, 1)]),
        ("1 2|1 2|2 2", [(1, 2, 2), (2, 2, 1)]),
        ("1 2 {}|007 1 {}", [(1, 2, 1), (7, 1, 1)]),
        ("1 2 0|2 1 -inf", [(1, 2, 0), (2, 1, -np.inf)]),
        ("1.0,2.0|1e1,0", [(1, 2, 1), (10, 0, 1)]),
        ("0 1 \u22122,5", [(0, 1, -2.5)]),
        ("0 1 1.234", [(0, 1, 1.234)]),
        ("0;1;1,234|1;0;0,5", [(0, 1, 1.234), (1, 0, 0.5)]),
        ("src,dst,timestamp,note|1,2,1700000000,", [(1, 2, 1)]),
        ("weight,distance,u,v|3,4,1,2", [(1, 2, 3)]),
        ("id,neighbour|1,2", [(1, 2, 1)]),
        ("src dst time (s)|1 2 17|2 1 18", [(1, 2, 1), (2, 1, 1)]),
        ("# sender receiver time|1 2 17", [(1, 2, 1)]),
        ("# FromNodeId ToNodeId Sign|1 2 +1|2 1 -1", [(1, 2, 1), (2, 1, -1)]),
        ("from to weight|1 2 1600000001|2 1 1600000002", [(1, 2, 1600000001), (2, 1, 1600000002)]),
        ("1 2 1e9|2 1 1e9", [(1, 2, 1e9), (2, 1, 1e9)]),
        ("a,b,c|0,1,2|1,0,7", [(0, 1, 2), (1, 0, 7)]),
        ('note from to|"p, q" 1 2|"p, q" 2 1', [(1, 2, 1), (2, 1, 1)]),
        ("0,1|1,2|2,0", [(0, 1, 1), (1, 2, 1), (2, 0, 1)]),
        ("0 1 2|1 2 3|2 0 4", [(0, 1, 2), (1, 2, 3), (2, 0, 4)]),
    ],
)
def test_small_graphs(load, text, expected):
    assert entries(load(text.replace("|", "\n"), "edges")) == expected


@pytest.mark.parametrize(
    ("text", "line", "options", "expected"),
    [
        ("0;1;1,234", 1, {"decimal": ","}, [(0, 1, 1.234)]),
        ("0 1 1,234", 1, {"decimal": "."}, [(0, 1, 1234)]),
        ("0;1;7|0;2;1.234", 2, {"decimal": ","}, [(0, 1, 7), (0, 2, 1234)]),
        ("0\t1.000", 1, {"decimal": ","}, [(0, 1000, 1)]),
        ("0;1;0,5|0;2;1.234", 2, {"decimal": ","}, [(0, 1, 0.5), (0, 2, 1234)]),
        ("0;1;1.234,5", 1, {"decimal": ","}, [(0, 1, 1234.5)]),
        ("0\t1\t1\xa0234,5", 1, {"decimal": ","}, [(0, 1, 1234.5)]),
        ('0,1,"1,234,567"', 1, {"decimal": "."}, [(0, 1, 1234567)]),
        ("0 1 5 1999", 1, {"columns": (0, 1, 2)}, [(0, 1, 5)]),
        ("0 1 cites", 1, {"columns": (1, 0)}, [(1, 0, 1)]),
        ("p sp 2 nodes|a 1 2 3", 1, {"columns": (1, 2, 3)}, [(1, 2, 3)]),
        ("from,to,heat|0,1,5", 1, {"columns": ["from", "to", "Heat"]}, [(0, 1, 5)]),
        ("from,to,cost,length|0,1,5,6", 1, {"columns": (0, 1, 3)}, [(0, 1, 6)]),
        ("id,a,b|0,1,5", 1, {"columns": ("a", "b")}, [(1, 5, 1)]),
        ("Weight of edges|0 1 5", 1, {"skip_lines": 1}, [(0, 1, 5)]),
        ('"from" "to"|"1" 4 5', 1, {"skip_lines": 1, "columns": (1, 2)}, [(4, 5, 1)]),
        ("Graph 7|0 1", 1, {"skip_lines": 1}, [(0, 1, 1)]),
        ("% sizes|2 2 1|1 2 5", 2, {"skip_lines": 2}, [(1, 2, 5)]),
        ("2 1|0 1", 1, {"skip_lines": 0}, [(0, 1, 1), (2, 1, 1)]),
        ("0 1 1600000009|0 1 1500000000", 1, {"columns": (0, 1)}, [(0, 1, 2)]),
        ("0 1 1600000009123|0 1 1600000009124", 1, {"columns": (0, 1)}, [(0, 1, 2)]),
        ("a,b,c|0,1,20240131", 2, {"columns": (0, 1, 2)}, [(0, 1, 20240131)]),
        ("0 1 1999|0 1 2004", 1, {"columns": (0, 1)}, [(0, 1, 2)]),
        ("# user item timestamp|0 1 5", 2, {"columns": (0, 1)}, [(0, 1, 1)]),
        ("src dst number of calls|0 1 5", 1, {"columns": (0, 1, 2)}, [(0, 1, 5)]),
        ("target source of each link|1 0", 1, {"skip_lines": 1, "columns": (1, 0)}, [(0, 1, 1)]),
        ("0,1,2|1,0,7", 1, {"skip_lines": 1}, [(1, 0, 7)]),
        ("0,1,2|1,0,7", 1, {"skip_lines": 0}, [(0, 1, 2), (1, 0, 7)]),
        ("0,1|0,1|1,0", 1, {"skip_lines": 1}, [(0, 1, 1), (1, 0, 1)]),
        ("0 1 2|1 0 7.0|1 0 0.5", 1, {"skip_lines": 1}, [(1, 0, 7.5)]),
        ("9 9 2|1 2|2 1", 1, {"skip_lines": 1}, [(1, 2, 1), (2, 1, 1)]),
        ("ann bob|cy dee", 1, {"skip_lines": 0}, [(0, 1, 1), (2, 3, 1)]),
        ("user,item|ann,tea", 1, {"skip_lines": 1}, [(0, 1, 1)]),
        ("0,1|ann,bob|bob,ann", 1, {"skip_lines": 1}, [(0, 1, 1), (1, 0, 1)]),
        ("ann,7|bob,7", 1, {"nodes": "names"}, [(0, 1, 1), (2, 1, 1)]),
        ("e 1 2|e 2 1", 1, {"columns": (1, 2)}, [(1, 2, 1), (2, 1, 1)]),
        (f"{10**18} 5|5 {10**18 + 1}", 1, {"nodes": "names"}, [(0, 1, 1), (1, 2, 1)]),
        ("ann likes bob|bob likes ann", 1, {"columns": (0, 2)}, [(0, 1, 1), (1, 0, 1)]),
        ("0:1", 1, {"separator": ":"}, [(0, 1, 1)]),
    ],
)
def test_keyword_settles_an_ambiguity(load, refusal, text, line, options, expected):
    text = text.replace("|", "\n")
    assert refusal(text, "a.txt").startswith(f", line {line}: ")
    assert entries(load(text, "a.txt", **options)) == expected


@pytest.mark.parametrize("before", [1, 300])
@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        ("1,2", "expected 3 fields"),
        ("1,2,0,5", "expected 3 fields"),
        ("1 2 3", "expected 3 fields"),
        ("1,,3", "the target is missing"),
        ("1,2,", "the weight is missing"),
        ("-1,2,3", "the source '-1' is not a node id"),
        ("1,2.5,3", "the target '2.5' is not an integer"),
        ("nan,2,3", "the source 'nan' is not an integer"),
        ("bob,2,3", "the source 'bob' is not a number"),
        ("#N/A,2,3", "'#N/A' is not a number"),
        ("1,2,5%", "'5%' is not a number"),
        ("1,2,1_0", "not a number"),
        ("1,2,\uff15", "not a number"),
        ("1,2,3\0", ""),
        ("1,2,1e999", "past the limit of float64"),
        ('1,2,"0,5"', "the decimal mark is '.'"),
        ('1,2,"3', "quotes"),
        ('1,2,"3"4', "quotes"),
        ('"1,2",3', "expected 3 fields"),
        (HEADER, "not a number"),
        (f"1,{10**12},3", "the limit is 500,000,000 nodes"),
        (f"{2**32 + 1},1,3", "the limit is 500,000,000 nodes"),
        (f"{10**30},1,3", "past the limit of 64-bit integers; give nodes='names'"),
    ],
)
def test_damaged_line_is_named(refusal, before, damaged, cause):
    message = refusal(HEADER + "0,1,0.5\n\n" * before + damaged, "a.csv")
    assert message.startswith(f", line {2 * before + 2}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "line 1: the file has no data"),
        ("source,target", "line 1: unknown format, or no data"),
        (";;|;;", "line 1: unknown format, or no data"),
        ('""', "line 1: unknown format, or no data"),
        ("alice bob|bob carol|1 2", "line 2: 'bob carol' is ambiguous"),
        ("from to|alice bob|1 2", "line 2: the source 'alice' is not a number"),
        ("O 1|1 2", "line 1: 'O 1' is ambiguous"),
        ("0 1x|1 2", "line 1: '0 1x' is ambiguous"),
        ("0,,5|1,2,5", "line 1: the target is missing"),
        ("0;1|1,2|2,3", "line 1: '0;1' is ambiguous"),
        ("7|1 2", "line 1: '7' is ambiguous"),
        ("a\tb\tc|1\t\t5", "line 2: the target is missing"),
        pytest.param("1 2|" * 300 + "1\xa0234", "line 301: expected 2 fields", id="no-break space"),
        ("0 1|1 2 3", "line 2: expected 2 fields"),
        ("from,to,weight|1,2", "line 1: the header has 3 names"),
        ("from,src,to|1,2,3", "line 1: the columns 'from, src, to' are ambiguous"),
        ("target,other|1,2", "line 1: the columns"),
        ("# Nodes: 3 Edges: 2|0 1", "line 2: the file is cut short"),
        (f"# Nodes: 3 Edges: {10**12}|0 1", "line 1: declares 1,000,000,000,000 entries"),
        ("x|%%MatrixMarket matrix coordinate real symmetric|2 2 1", "line 2: a Matrix Market"),
        ("% sym unweighted|% 3 4 4|1 2|2 3", "line 4: the file is cut short"),
        ("ann,bob|bob,cy|start,end|cy,ann", "line 1: 'ann,bob' is ambiguous"),
        ("ann,bob|bob,cy,5|cy,ann,5", "line 1: 'ann,bob' is ambiguous"),
        pytest.param("from,to|" + "a,b|" * 2000 + "a,", "line 2002: the target is", id="no name"),
        ("0\0 \x001\0", "line 1: unknown format: this is binary data"),
    ],
)
def test_refusal_gives_line_and_cause(refusal, text, message):
    assert message in refusal(text.replace("|", "\n"), "a.txt")


NAMED = {
    "spaces": ("", "{} {} {}"),
    "networkx": ("", "{} {} {{'weight': {}}}"),
    "gephi": ("Source,Target,Type,Weight\n", "{},{},Directed,{}"),
    "target first": ("My friends\n\nweight;to;from\n", "{2} ; {1} ; {0}"),
    "unknown header": ("My friends\nperson,friend,calls\n", '"{}","{}",{}'),
    "pandas": (",source,target,weight\n", "7,{},{},{}"),
}


@pytest.mark.parametrize("copies", [1, 1024])
@pytest.mark.parametrize("spelling", NAMED)
def test_names_are_numbered_as_they_appear(tmp_path, spelling, copies):
    top, form = NAMED[spelling]
    edges = [("zo\xeb", "a.b", 2), ("a.b", "007x", 3), ("Zo\xeb", "zo\xeb", 5)]
    body = "".join(form.format(*edge) + "\n" for edge in edges)
    (tmp_path / "a").write_text(top + body * copies, encoding="utf-8")
    matrix, names = load_graph(tmp_path / "a")
    assert names == ["zo\xeb", "a.b", "007x", "Zo\xeb"]
    assert entries(matrix / copies) == [(0, 1, 2), (1, 2, 3), (3, 0, 5)]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (b"Doe, J.\tRoute #5\t0,5\nRoute #5\tDoe, J.\t1,5\n" * 999, ["Doe, J.", "Route #5"]),
        (b"from,to\nNew York,12\nNew York,012", ["New York", "12", "012"]),
        (b"from,to\nM\xfcller,M\xf6ller", [r"M\xfcller", r"M\xf6ller"]),
        ("from,to\nZo\xeb B,Zoe\u0308\xa0B\nann,Ann".encode(), ["Zo\xeb B", "ann", "Ann"]),
        (b"from,to\n3,4", None),
    ],
    ids=["marks", "digits", "latin-1", "lookalikes", "ids"],
)
def test_names_stay_as_written(tmp_path, content, names):
    (tmp_path / "a").write_bytes(content)
    assert load_graph(tmp_path / "a")[1] == names


@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        ("% sym unweighted|1 2|2 2", (3, 3), [(1, 2, 1), (2, 1, 1), (2, 2, 1)]),
        ("% sym unweighted|1 2|2 1", (3, 3), [(1, 2, 1), (2, 1, 1)]),
        ("% sym positive|1 2|2 1", (3, 3), [(1, 2, 2), (2, 1, 2)]),
        ("% asym signed|% 1 4 4|1\t2\t-1", (5, 5), [(1, 2, -1)]),
        ("% asym dynamic|1 2 +1 50|2 1 +1 60|1 2 -1 70", (3, 3), [(2, 1, 1)]),
        ("% bip unweighted|1 1|3 1", (4, 2), [(1, 1, 1), (3, 1, 1)]),
        ("% bip weighted|% 1 2 5|1 1 4.5 1600000000", (3, 6), [(1, 1, 4.5)]),
    ],
)
def test_konect(load, text, shape, expected):
    matrix = load(text.replace("|", "\n"), "out.graph")
    assert (matrix.shape, entries(matrix)) == (shape, expected)


def test_mtx_without_a_banner(load, refusal):
    assert entries(load(SPACED, "a.mtx")) == EDGES
    for count in (3, 4):
        assert "a line of sizes" in refusal(f"5 5 {count}\n" + SPACED, "a.mtx")


def test_a_late_number_settles_the_decimal_mark(load, refusal):
    doubtful = "0;1;2\n" * 300 + "1;0;1,250\n"
    assert "line 301: the weight '1,250' is ambiguous" in refusal(doubtful, "a.csv")
    assert entries(load(doubtful + "1;1;0,5", "a.csv")) == [(0, 1, 600), (1, 0, 1.25), (1, 1, 0.5)]
    assert load("0;1;1,250\n" * 300 + "1;1;0,500", "a.csv").data.tolist() == [375, 0.5]
    assert "line 301: the target '1.000' is ambiguous" in refusal("0 1\n" * 300 + "0 1.000", "a")


def test_large_file_keeps_values_and_line_numbers(load, refusal):
    count = 150_000
    text = "".join(f"{node} {node // 2} {node}.5\n" for node in range(count))
    matrix = load(text, "a.txt")
    np.testing.assert_array_equal(matrix.indices, np.arange(count) // 2)
    np.testing.assert_array_equal(matrix.data, np.arange(count) + 0.5)
    assert refusal(text + "1 x 1", "a.txt").startswith(f", line {count + 1}: ")
    assert "gzip data is damaged or cut short" in refusal(gzip.compress(b"0 1\n" * 999)[:-5], "a")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"separator": "::"}, "separator must be"),
        ({"decimal": ";"}, "decimal must be"),
        ({"columns": (0, 0)}, "columns must be"),
        ({"columns": "ab"}, "columns must be"),
        ({"nodes": True}, "nodes must be"),
        ({"variable": "A"}, "variable= is for MATLAB"),
        ({"skip_lines": -1}, "skip_lines must be"),
        ({"columns": (0, 3)}, "no column 3"),
        ({"columns": ("source", "sink")}, "one column named 'sink'"),
        ({"skip_lines": 10**12}, "no data"),
    ],
)
def test_bad_keywords(load, options, cause):
    with pytest.raises(InputError, match=cause):
        load(HEADER + ROWS, "a.csv", **options)


def test_keywords_are_for_edge_lists_only(refusal):
    assert "decimal= is for edge lists" in refusal("1, 1, 0\n0 0", "a.smtx", decimal=",")
