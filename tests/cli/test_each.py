import json
import re
from decimal import Decimal

import pytest

from symloop.cli.input_files import read_inputs
from symloop.errors import ConfigError
from symloop.simulator import Fault


def lines_of(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


@pytest.fixture
def orders(project, sim):
    sim.script = lambda request: Fault.status(400) if "bad" in request.prompt else f"About {request.prompt}"
    (project / "orders.txt").write_text("one\n\ntwo\nthree\n")


def test_each_input_gets_a_line_in_order_after_an_estimate_that_covers_the_bill(cli, sim, orders):
    printed = cli("run", "shop:Shop", "--each", "orders.txt")
    assert printed.code == 0
    assert [(each["line"], each["input"], each["output"]) for each in lines_of(printed)] == [
        (1, "one", "About one"),
        (3, "two", "About two"),
        (4, "three", "About three"),
    ]
    assert sum(Decimal(each["cost_usd"]) for each in lines_of(printed)) == sim.bill
    low, high = re.match(r"Estimated cost of 3 inputs: \$(\S+) to \$(\S+)\.\n", printed.err).groups()
    assert Decimal(low) <= sim.bill <= Decimal(high)


def test_the_job_that_it_names_goes_on_without_paying_again(cli, sim, orders):
    first = cli("run", "shop:Shop", "--each", "orders.txt", "--max-wait", "1d")
    again = cli("run", "shop:Shop", "--each", "orders.txt", "--job", re.search(r"--job (\S+)", first.err)[1])
    assert [each["output"] for each in lines_of(again)] == [each["output"] for each in lines_of(first)]
    assert [request.tier for request in sim.requests] == ["batch"] * 3
    assert "on the batch tier" in first.err


def test_failures_and_a_spent_budget_show_in_the_lines_and_the_exit_code(cli, sim, orders, project):
    (project / "rows.csv").write_text("id,prompt\n1,good\n2,bad\n3,\n")
    printed = cli("run", "shop:Shop", "--each", "rows.csv")
    assert (printed.code, [each["outcome"] for each in lines_of(printed)]) == (1, ["done", "error", "error"])
    assert lines_of(printed)[0]["input"] == {"id": "1", "prompt": "good"}
    printed = cli("run", "shop:Shop", "--each", "orders.txt", "--budget", "0.0001")
    assert (printed.code, {each["outcome"] for each in lines_of(printed)}) == (3, {"budget_exhausted"})


def test_a_prompt_follows_each_input(cli, sim, orders):
    cli("run", "shop:Shop", "Summarise it.", "--each", "-", stdin=b"one\n")
    assert [block["text"] for block in sim.requests[0].body["messages"][0]["content"]] == ["one", "Summarise it."]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--each", "orders.txt", "--estimate"], 0),
        (["--each", "broken.jsonl"], 2),
        (["--each", "missing.txt"], 2),
        (["--each", "orders.txt", "--max-wait", "soon"], 2),
        (["--each", "orders.txt", "--session", "s"], 2),
        (["Hi", "--job", "nightly"], 2),
    ],
)
def test_nothing_is_spent_on_an_estimate_or_a_mistake(cli, sim, orders, project, arguments, code):
    (project / "broken.jsonl").write_text('"fine"\n{"prompt": \n')
    printed = cli("run", "shop:Shop", *arguments)
    assert (printed.code, printed.out, sim.requests) == (code, "", [])


def test_a_terminal_gets_a_bar_with_the_spend_and_the_time_left(terminal, orders):
    screen = terminal("run", "shop:Shop", "--each", "orders.txt")
    for text in ("Estimated cost", "0 of 3, spent $0.0000, time left", '"About one"', "3 done. Spent $"):
        screen.expect(text)


@pytest.mark.parametrize(
    ("name", "content", "field", "texts"),
    [
        ("a.txt", "\ufeffone\r\n \r\ntwo \u2028 halves\r\n", None, ["one", "two \u2028 halves"]),
        ("a.jsonl", '"one"\n\n{"Prompt": "two", "id": 2}\n{"prompt": "three"}', None, ["one", "two", "three"]),
        ("a.jsonl", '{"name": "Zoë", "age": NaN}', None, ['{"name": "Zoë", "age": null}']),
        ("a.CSV", '\ufeff\r\nid;text;\r\n1;"a; b\r\nc";\r\n;;\r\n2; d, e;\r\n', "Text", ["a; b\nc", "d, e"]),
        ("a.csv", "sep=|\nid|prompt\n1|one", None, ["one"]),
        ("a.csv", ",prompt\n0,one", None, ["one"]),
        ("a.csv", "text\n" + "long " * 40_000, None, [("long " * 40_000).strip()]),
        ("a.tsv", "name\tcity\nAnn\tOslo, NO", None, ['{"name": "Ann", "city": "Oslo, NO"}']),
    ],
    ids=range(8),
)
def test_files_are_read_as_people_and_programs_save_them(project, name, content, field, texts):
    (project / name).write_bytes(content.encode())
    assert [each.text for each in read_inputs(name, field)] == texts


@pytest.mark.parametrize(
    ("name", "content", "field", "complaint"),
    [
        ("a.txt", "café".encode("latin-1"), None, "not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), None, "not UTF-8"),
        ("a.jsonl", b'{"id": 1, "prompt": "one"}\n{"id": 2}', None, "line 2 has no field 'prompt'"),
        ("a.json", b"[]", None, "JSON Lines"),
        ("a.csv", b"Orders\nid,prompt\n1,one", None, "line 2 has cells that do not match"),
        ("a.csv", b"Orders,\nid,prompt\n1,one", None, "line 2 has cells that do not match"),
        ("a.csv", b"id,prompt\n1,one, two", None, "line 2 has cells that do not match"),
        ("a.csv", b"1,one\n2,two", None, "line 1 must name the columns"),
        ("a.csv", b"Where is my order?\nAnd mine?", None, "line 1 must name the columns"),
        ("a.csv", b'id,prompt\n1,"one\n2,two', None, "line 2 is not valid CSV"),
        ("a.csv", b"a,a\n1,2", None, "two columns 'a'"),
        ("a.csv", b"id,text\n1,one", "body", r"no field 'body'. It has \['id', 'text'\]"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(project, name, content, field, complaint):
    (project / name).write_bytes(content)
    with pytest.raises(ConfigError, match=complaint):
        list(read_inputs(name, field))
