import pytest

import ktir
from ktir.sizing.trace_file import read_trace

CLEAN = [(0, 1100, 64), (0.5, 20, 1), (1.25, 3, 2000)]


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "trace.csv").write_bytes(text.encode(encoding))
    return read_trace(path).arrivals


@pytest.mark.parametrize(
    "text",
    [
        "time,prompt,output\n0,1100,64\n0.5,20,1\n1.25,3,2000\n",
        "\ufeffTime (s);Prompt tokens;Output tokens;\r\n0;1.100;64;\r\n0,5;20;1;\r\n1,25;3;2 000;",
        'Monday,,\n,,\noutput, time, prompt\n64, 7, "1,100"\n,,\n"2,000",8.25,3.0\n1,7.5,20\n',
        "sep=\t\rtime\tuser\tprompt\toutput\r0\ta\t1.1E+03\t64\r.5\tb\t20\t1\r1.25\t\t3\t2000",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.0000000,1100,64\n"
        "2023-11-16T23:59:59.5Z,20,1\n2023-11-17 01:00:00.25+01:00,3,2000",
    ],
    ids=["clean", "european", "title_and_gaps", "tabs", "dates"],
)
def test_forms_that_read_alike(tmp_path, text):
    assert read(tmp_path, text) == CLEAN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,1100,64", "no line names the columns"),
        ("time (ms),prompt,output\n0,1,1", "in seconds"),
        ("time,prompt,output\n", "no requests"),
        ("time,timestamp,prompt,output\n0,0,1,1", "two columns give the time"),
        ("time;prompt;output\n1.250;20;1", "line 2: '1.250' may have decimals or thousands"),
        ("time,prompt,output\n0,5,20,1", "line 2: it has 4 cells"),
        ("time,prompt,output\n0,20,1\n\nTotal,20,1", "line 4: the time is 'Total'"),
        ("time,prompt,output\n01/02/2024 10:00,20,1", "or a date such as"),
        ("time,prompt,output\n2024-02-01,20,1\n3,20,1", "cannot be mixed"),
        ("time,prompt,output\n45247.761,1,1\n45247.7612,1,1", "a spreadsheet's date"),
        ("time,prompt,output\n1700158546680,1,1", "in milliseconds"),
        ("time,prompt,output\n0,20", "the output is ''"),
        ("time,prompt,output\n0,2.5,1", "the prompt is '2.5'"),
        ("time,prompt,output\nnan,2,1", "the time is 'nan'"),
    ],
)
def test_a_message_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ktir.Error, match=cause):
        read(tmp_path, text)


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(ktir.Error, match="save it as CSV UTF-8"):
        read(tmp_path, "time,prompt,output\n0,1,1", "utf-16")
    with pytest.raises(ktir.Error, match="No such file"):
        read_trace(tmp_path / "other.csv")
