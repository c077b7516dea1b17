import gzip
import io

import numpy as np
import pytest
import torch

from sparsetir import InputError
from sparsetir.io import load_points, voxelize

POINTS = np.float32([[1.5, -2, 3], [-4, 5.25, 6], [7, 8, -9], [0, 1, 2]])
HEADER = (
    "ply\nformat {} 1.0\ncomment a scan\nelement camera 1\nproperty short id\n"
    "element vertex 4\nproperty uchar red\nproperty float z\nproperty float x\nproperty float y\n"
    "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
)
TEXT = HEADER.format("ascii") + "7\n9 3 1.5 -2\n9 6 -4 5.25\n9 -9 7 8\n9 2 0 1\n3 0 1 2\n"


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def widened(*attributes):
    return np.hstack([POINTS, np.tile(np.float32(attributes), (len(POINTS), 1))])


def binary_ply(order):
    records = np.array([(9, z, x, y) for x, y, z in POINTS], "u1" + f",{order}f4" * 3)
    header = HEADER.format("binary_little_endian" if order == "<" else "binary_big_endian")
    return header.encode() + bytes(2) + records.tobytes() + b"\3" + bytes(12)


GOOD = {
    "kitti.BIN": widened(0.5).tobytes(),
    "sweep.pcd.bin": widened(200, 31).tobytes(),
    "packed.bin.gz": gzip.compress(widened(0.5).tobytes()),
    "plain.npy": saved(np.save, POINTS),
    "packed.npy.gz": gzip.compress(saved(np.save, POINTS)),
    "wide.npy": saved(np.save, np.asfortranarray(widened(1, 2, 3), ">f8")),
    "records.npy": saved(np.save, np.rec.fromarrays(POINTS.T[::-1], names="Z,Y,X")),
    "named.npz": saved(np.savez, rgb=POINTS + 1, xyz=POINTS),
    "single.npz": saved(np.savez_compressed, POINTS),
    "text.ply": TEXT.encode(),
    "windows.ply": TEXT.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
    "utf16.ply": TEXT.upper().encode("utf-16"),
    "little.ply": binary_ply("<"),
    "big.ply": binary_ply(">"),
    "quads.ply": binary_ply(">").replace(b"face 1", b"face 2") + b"\4" + bytes(16) + b"\n",
    "list_first.ply": binary_ply("<").replace(b"short id", b"list short int ids"),
    "plain.xyz": saved(np.savetxt, POINTS),
    "colours.xyz.gz": gzip.compress(saved(np.savetxt, widened(1, 2, 3), fmt="%g")),
    "count.pts": b"4\n" + saved(np.savetxt, widened(9), fmt="%g"),
    "cloudcompare.asc": b"//Z,Y,X\n" + saved(np.savetxt, POINTS[:, ::-1], delimiter=","),
    "excel.csv": "Scan\n\n;X (m);Y (m);Z (m)\n0;1,5;-2;3\n1;-4;5,25;6\n2;7;8;-9\n3;0;1;2".encode(
        "utf-16"
    ),
    "points.npz": saved(np.savez, rgb=POINTS + 1, Points=POINTS),
}
BAD = {
    "empty.bin": (b"", "is empty"),
    "short.bin": (GOOD["kitti.BIN"][:-4], "may be cut short"),
    "sweep.bin": (GOOD["sweep.pcd.bin"], "ambiguous: as KITTI's 4 values"),
    "colours.bin": (widened(9, 9, 9).tobytes(), "ambiguous"),
    "kitti.pcd.bin": (GOOD["kitti.BIN"] * 5, "ambiguous: as nuScenes's 5 values"),
    "short.npy": (GOOD["plain.npy"][:-1], "cut short"),
    "long.npy": (GOOD["plain.npy"] + bytes(4), "more bytes than it declares"),
    "header.npy": (GOOD["plain.npy"][:20], "damaged, cut short"),
    "transposed.npy": (saved(np.save, POINTS.T), r"shape \(3, 4\) is ambiguous"),
    "flat.npy": (saved(np.save, POINTS.ravel()), r"has shape \(12,\)"),
    "complex.npy": (saved(np.save, POINTS * 1j), "expected real numbers"),
    "objects.npy": (saved(np.save, POINTS.astype(object)), "allow_pickle=False"),
    "two.npz": (saved(np.savez, a=POINTS, b=POINTS), "found 'a, b'"),
    "short.npz": (GOOD["named.npz"][:-30], "damaged, cut short"),
    "header.ply": (TEXT[:60].encode(), "no end_header"),
    "short.ply": (TEXT[:-8].encode(), "line 18: the file is cut short"),
    "long.ply": (TEXT.encode() + b"1 2 3 4\n", "line 20: more entries"),
    "comma.ply": (TEXT.replace("5.25", "5,25").encode(), "line 16: the y '5,25' is not a number"),
    "type.ply": (TEXT.replace("float z", "real z").encode(), "line 8: 'property real z'"),
    "flat.ply": (TEXT.replace("float z", "float w").encode(), "one number named z"),
    "cut.ply": (GOOD["big.ply"][:-20], "cut short"),
    "cut_face.ply": (GOOD["big.ply"][:-1], "cut short.* 'face'"),
    "cut_quad.ply": (GOOD["quads.ply"][:-3], "cut short.* 'face'"),
    "cut_line.ply": (TEXT[:-3].encode(), "line 19: the file is cut short inside the last 'face'"),
    "shifted.ply": (GOOD["big.ply"].replace(b"end_header\n", b"end_header\n\n"), "bytes of"),
    "fewer.ply": (GOOD["big.ply"].replace(b"vertex 4", b"vertex 3"), "bytes of"),
    "huge.ply": (GOOD["big.ply"].replace(b"vertex 4", b"vertex 1000000000000"), "cut short"),
    "flat.xyz": (b"1 2\n3 4\n", "line 1: expected x, y and z"),
    "cut.xyz": (b"1 2 3\n4 5", "line 2: expected 3 fields"),
    "cut.pts": (b"5" + GOOD["count.pts"][1:], "line 5: the file is cut short"),
    "groups.xyz": (b"1,234 2 3\n", "ambiguous.*decimal="),
    "scan.las": (b"LASF", "unknown format"),
}


@pytest.mark.parametrize("name", GOOD)
def test_every_format_gives_the_same_points(tmp_path, name):
    (tmp_path / name).write_bytes(GOOD[name])
    points = load_points(tmp_path / name)
    assert points.tolist() == POINTS.tolist()
    assert points.dtype in (np.float32, np.float64)
    assert points.flags.c_contiguous and points.flags.writeable


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_refused_with_the_cause(tmp_path, name):
    content, cause = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load_points(tmp_path / name)


def test_keywords_settle_text(tmp_path):
    (tmp_path / "a.xyz").write_text("Scan 7\n1,234:2:3\n")
    points = load_points(tmp_path / "a.xyz", separator=":", decimal=",", skip_lines=1)
    assert points.tolist() == [[1.234, 2, 3]]


def test_columns_settles_a_layout(tmp_path):
    widened(9, 9, 9).tofile(tmp_path / "a.bin")
    assert load_points(tmp_path / "a.bin", columns=6).tolist() == POINTS.tolist()
    with pytest.raises(InputError, match="columns must be"):
        load_points(tmp_path / "a.bin", columns=2)


@pytest.mark.parametrize("size", [0.5, (0.5, 2), (1, 0.25, 3)])
def test_voxels_are_the_distinct_cells(size):
    points = np.random.default_rng(0).normal(size=(300, np.size(size)))
    cells = np.floor(points / size).astype(int)
    cells -= cells.min(axis=0)
    coords, shape, voxel_of = voxelize(torch.tensor(points), size)
    assert coords.dtype == np.int32
    assert coords.tolist() == [[0, *cell] for cell in sorted(set(map(tuple, cells)))]
    assert shape == tuple(cells.max(axis=0) + 1)
    assert (coords[voxel_of, 1:] == cells).all()


def test_no_points_give_no_voxels():
    coords, shape, voxel_of = voxelize(np.empty((0, 3)), 1)
    assert (coords.shape, shape, voxel_of.shape) == ((0, 4), (1, 1, 1), (0,))


@pytest.mark.parametrize(
    ("points", "size", "cause"),
    [
        ([[0, 0], [1, np.nan]], 1, r"points\[1\] is \[1.0, nan\]"),
        ([[np.inf]], 1, "not finite"),
        ([[0, 0], [1]], 1, "rows of numbers"),
        (widened(1), 1, "must have shape"),
        (POINTS, 0, "positive number"),
        (POINTS, "1", "positive number"),
        (POINTS, (1, 1), "or 3 of them"),
        (POINTS, 1e-9, "too small"),
        (POINTS, 1e-320, "too small"),
    ],
)
def test_voxelize_names_the_cause(points, size, cause):
    with pytest.raises(InputError, match=cause):
        voxelize(points, size)
