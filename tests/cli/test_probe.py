from symloop.simulator import Simulator

MODEL = "anthropic:claude-sonnet-5-6"


def test_the_probe_states_its_budget_and_prints_a_line_for_what_did_not_hold(cli, monkeypatch):
    sim = Simulator(lookback=12)
    with sim.serve() as url:
        for name, value in sim.environ(url).items():
            monkeypatch.setenv(name, value)
        printed = cli("probe", "--model", MODEL)
    assert printed.code == 0 and "at most $0.50" in printed.err
    assert printed.out.count("  held") == 4 and f'register_model("{MODEL}", lookback=12)' in printed.out


def test_a_budget_that_is_too_small_has_its_own_exit_code(cli, sim):
    printed = cli("probe", "--model", MODEL, "--budget", "0.0001", "--json")
    assert (printed.code, printed.json["findings"], sim.requests) == (3, [], [])
    assert cli("probe", "--model", MODEL, "--budget", "a lot").code == 2
