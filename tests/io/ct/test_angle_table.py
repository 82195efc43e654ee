import numpy as np
import pytest

from ddl_torch.errors import InputError
from ddl_torch.io.ct.angle_table import read_angle_column
from ddl_torch.io.ct.angles import read_angles

DEGREES = [-7.5 + 22.5 * index for index in range(8)]


def format_rows(template, *, decimal_comma=False):
    rows = []
    for index, angle in enumerate(DEGREES):
        values = {"a": f"{angle:g}", "t": f"{0.3 * index:.1f}", "r": f"{np.radians(angle):.8e}"}
        if decimal_comma:
            values = {name: text.replace(".", ",") for name, text in values.items()}
        rows.append(template.format(i=index + 1, **values))
    return "\n".join(rows) + "\n"


def read_degrees(tmp_path, text):
    path = tmp_path / "log.txt"
    path.write_bytes(text.encode())
    angles = read_angles(path, {}, tmp_path / "scan.npy")
    return angles.to_degrees(angles.count, False, tmp_path / "scan.npy")


TABLES = {
    "bare": format_rows("{a}"),
    "comments": "# scan 12\n" + format_rows("{a}  # view {i}") + "# end\n",
    "one row": ", ".join(map(str, DEGREES)),
    "python list": str(DEGREES),
    "titled row": "view;1;2;3;4;5;6;7;8\nangle;" + format_rows("{a};").replace("\n", ""),
    "scanner log": "Projections\tFrames\n8\t1\nProjection\tAngle(deg)\tTime(s)\n"
    + format_rows("{i}\t{a}\t{t}"),
    "preamble of equal width": "Projections\tFrames\n8\t1\nView\tAngle\n" + format_rows("{i}\t{a}"),
    "count above the list": "Number of angles\n8\nAngles\n" + format_rows("{a}"),
    "colon after the index": "Proj\tAngle(deg)\n" + format_rows("{i}:   {a}"),
    "quoted": '"Time","ANGLE"\r\n' + format_rows('"{t}","{a}"\r', decimal_comma=True),
    "semicolons": "Scan 3, Tuesday;;\n;;\nNr;Winkel;Zeit\n"
    + format_rows("{i};{a};{t}", decimal_comma=True)
    + ";;\nEnd of log\n",
    "decimal commas alone": format_rows("{a}", decimal_comma=True),
    "title with a comma": "Angle, deg\n" + format_rows("{a}", decimal_comma=True),
    "spaces and decimal commas": format_rows("  {i}   {a} ", decimal_comma=True),
    "spaces in titles": "# View Time (s) Angle (deg)\n" + format_rows("{i} {t} {a}"),
    "index without a header": format_rows("{i},{a}"),
    "index last": format_rows("{a}\t{i}"),
    "caption": "Angle list\n" + format_rows("{i} {a}"),
    "total": "file,angle\n" + format_rows("p{i},{a}") + "Total,570\n",
    "pandas": ",0\n" + format_rows("{i},{a}"),
    "file names": format_rows("view {i}.tif,{a}"),
    "constant tilt": "tilt_angle,rotation_angle\n" + format_rows("30,{a}"),
    "both units": "theta_rad,theta_deg\n" + format_rows("{r},{a}"),
    "row of units": "time,angle\ns,rad\n" + format_rows("{t},{r}"),
    "degree signs": format_rows("{a}°").replace("-", "\u2212"),
}


@pytest.mark.parametrize("name", TABLES)
def test_parses_angles_from_table(tmp_path, name):
    np.testing.assert_allclose(read_degrees(tmp_path, TABLES[name])[0], DEGREES, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("index,angle\n0,0\n1,7\n2,90\n", [0, 7, 90]),
        ("0,0\n1,30\n2,60\n3,90\n4,120\n", [0, 30, 60, 90, 120]),
        ("0,5\n30,5\n60,5\n", [0.5, 30.5, 60.5]),
        ("0,000\n30,000\n60,000\n", [0, 30, 60]),
        ("angle;time\n0,5;1\n900,5;2\n1.080,5;3\n", [0.5, 900.5, 1080.5]),
        ("angle,time\n1,0.5\n2,0.7\n3,0.9\n4,1\n5,2\n6,3\n7,4\n8,5\n", range(1, 9)),
        ("angle\n0\n30\nangle\n60\n90\n120\n", [0, 30, 60, 90, 120]),
    ],
)
def test_distinguishes_decimal_commas_from_index_columns(tmp_path, text, expected):
    np.testing.assert_allclose(read_degrees(tmp_path, text)[0], expected)


def test_inferred_column_is_named_in_a_note(tmp_path):
    _, notes = read_degrees(tmp_path, TABLES["index without a header"])
    assert notes == ["the angles are taken from column 2 of log.txt"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no numbers"),
        (format_rows("{a},{t}"), r"line 1: .*-7\.5 \| 0\.0.*title that column"),
        ("angle\n0\n3O\n60\n90\n", "line 3: 3O is not an angle"),
        ("angle\n#N/A\n30\n60\n", "line 2: #N/A is not an angle"),
        ("view,angle\n1,x\n2,30.0\n3,60.0\n", "line 2: x is not an angle"),
        ("view,angle\n1,0.0\n2,30.0\n3,\n", "line 4: an empty cell"),
        ("view,angle\n1,0\n2,22,5\n3,45\n", r"line 3: 2 \| 22 \| 5 has 3 cells"),
        ("view,angle\n1,7,5\n2,22,5\n3,37,5\n", r"line 2: 1 \| 7 \| 5 has 3 cells"),
        ("0,1\n1,7\n2,2\n", "line 3: 2,2 is one number.*decimal point"),
        ("angle\n0\n900\n1,800\n", "line 4: in 1,800.*thousands"),
        ('angle,note\n0.0,"a\n30.0,b\n', "line 2: a quotation mark"),
    ],
)
def test_ambiguous_table_names_line_and_value(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"log\.txt.*{message}"):
        read_degrees(tmp_path, text)


def test_unclosed_quotation_mark_in_a_comment_is_ignored(tmp_path):
    (path := tmp_path / "a.txt").write_text('# sample "A\n0\n60\n120\n')
    np.testing.assert_array_equal(read_angle_column(path).values, [0, 60, 120])
