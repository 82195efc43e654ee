import pytest

from ddl_torch.data.split_file import read_split_file
from ddl_torch.errors import InputError
from ddl_torch.evaluation.report.tables import write_csv

EXPECTED_SETS = {"train": ["007"], "validation": ["Müller, A"], "test": ["-1e3"]}


@pytest.mark.parametrize(
    "text",
    [
        'subject,set\n007,train\n"Müller, A",validation\n-1e3,test\n',
        '\ufeffSubject,Set,\r\n007,Train,\r\n"Müller, A",Validation,\r\n-1e3,TEST,\r\n,,\r\n',
        '\nset, subject \rtrain, 007\r\rvalidation, "Müller, A"\rtest , -1e3',
        "subject;set\n007;train\nMüller, A;validation\n-1e3;test\n",
        'sep=;\nSplit 2, final;\n;\n"Set";"Subject"\nTraining;007\nval;Müller, A\ntest;-1e3\n',
        "\tsubject\tset\tnote\n0\t007\ttrain\ta;b\n1\tMüller, A\tvalidation\n2\t-1e3\ttest\n",
        'subject  set\n007      train\n# checked\n"Müller, A" validation\nsubject set\n-1e3 test\n',
    ],
)
def test_reads_common_table_dialects(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_split_file(tmp_path / "a.csv") == EXPECTED_SETS


def test_formula_like_name_survives_round_trip(tmp_path):
    write_csv(
        tmp_path / "a.csv",
        [{"subject": name, "set": key} for key, (name,) in EXPECTED_SETS.items()],
    )
    assert read_split_file(tmp_path / "a.csv") == EXPECTED_SETS


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "needs the columns"),
        (b"subject;set\n", "lists no subject"),
        (b"subject;set\na;test\n\nb;\n", "line 4: b has no set"),
        (b"subject,set,set\na,test,train\n", "two columns set"),
        (b'subject,set,note\na,train,"x\nb,test,y\n', "line 2: a quotation mark"),
        (b"subjcet,set\na,test\n", "no column subject, but subjcet"),
        (b"subject,set\na,valdation\n", "line 2: .*valdation.*did you mean validation"),
        (b"subject,set\na,train\na,test\n", "a is in two sets"),
        ("subject,set\nMüller,test\n".encode("cp1252"), "not UTF-8"),
        ("subject,set\na,test\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_rejects_malformed_split_file(tmp_path, contents, cause):
    (tmp_path / "a.csv").write_bytes(contents)
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        read_split_file(tmp_path / "a.csv")
