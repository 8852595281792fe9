"""The input bill on recorded traffic: the tables of docs/replay.md and docs/trimming.md, and the chart docs/bill.svg.

python -m benchmarks.bill [--traces FOLDER] [--chart FILE] [--folds] [--models]
"""

import argparse
import random
from pathlib import Path

from symloop.models import find_model
from symloop.replay import read_traces, replay

ROOT = Path(__file__).parents[1]
MODEL = "anthropic:claude-sonnet-5-6"
OTHER_MODELS = ("anthropic:claude-sonnet-4-6", "openai:gpt-6.2-sol")
CACHING = ("off", "automatic:5m", "automatic:1h", "timer", "closed", "adaptive")
TRIMMING = ("masking", "clear-at-100k", "adaptive", "trim")
CHARTED = {
    "automatic:5m": ("automatic, 5m", "#c3c9d0"),
    "automatic:1h": ("automatic, 1h", "#99a2ac"),
    "timer": ("keep-alive timer", "#636c76"),
    "adaptive": ("symloop", "#1f6fbf"),
    "trim": ("symloop, trim=True", "#2f9e6e"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", type=Path, default=ROOT.parent / "shared" / "data" / "traces")
    parser.add_argument("--chart", type=Path, help="where to write the SVG chart")
    parser.add_argument("--folds", action="store_true", help="also replay random halves, each learning from nothing")
    parser.add_argument("--models", action="store_true", help="also replay at other models' prices")
    options = parser.parse_args()

    files = {path.stem: list(read_traces(path)) for path in sorted(options.traces.glob("*.jsonl"))}
    if not files:
        parser.error(f"there are no .jsonl files in {options.traces}")
    ratios, ideals = {}, {}
    for name, traces in files.items():
        result = replay(traces, MODEL, ["off", "automatic:5m", "automatic:1h", "adaptive"], baselines=True)
        ratios[name] = {strategy: result.over_ideal(strategy) for strategy in result.bills}
        ratios[name] |= {"closed": adaptive(traces, closed=True), "trim": adaptive(traces, trim=True)}
        ideals[name] = f"${result.ideal_pico / 1e12:.2f}"
    print_table(
        ["Traces", "ideal", *CACHING], [[name, ideals[name], *map(ratios[name].get, CACHING)] for name in files]
    )
    print_table(["Traces", *TRIMMING], [[name, *map(ratios[name].get, TRIMMING)] for name in files])
    if options.chart:
        options.chart.write_text(chart(ratios), encoding="utf-8")
    if options.folds:
        rows = ([name, ratios[name]["timer"], *on_halves(traces)] for name, traces in files.items())
        print_table(["Traces", "timer", "adaptive, mean", "lowest", "highest"], rows)
    if options.models:
        print_table(["Traces", "Model", "best automatic", "timer", "adaptive", "trim"], other_models(files))


def adaptive(traces, model=MODEL, **options):
    return replay(traces, model, ["adaptive"], **options).over_ideal("adaptive")


def on_halves(traces):
    """Three random splits. Each half is played by an agent that has seen nothing of the other."""
    ratios = []
    for seed in (11, 12, 13):
        shuffled = random.Random(seed).sample(traces, len(traces))
        halves = [replay(shuffled[start::2], MODEL, ["adaptive"]) for start in (0, 1)]
        ratios.append(sum(half.bills["adaptive"].pico for half in halves) / sum(half.ideal_pico for half in halves))
    return sum(ratios) / len(ratios), min(ratios), max(ratios)


def other_models(files):
    for model in OTHER_MODELS:
        automatic = [f"automatic:{ttl}" for ttl in find_model(model).rules.ttls]
        for name, traces in files.items():
            result = replay(traces, model, [*automatic, "timer", "adaptive"])
            best, trimmed = min(map(result.over_ideal, automatic)), adaptive(traces, model, trim=True)
            yield [name, model, best, result.over_ideal("timer"), result.over_ideal("adaptive"), trimmed]


def print_table(headings, rows):
    print("| " + " | ".join(headings) + " |\n" + "| --- " * len(headings) + "|")
    for row in rows:
        print("| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row) + " |", flush=True)
    print()


def chart(ratios):
    """Bars of each setting's bill as a multiple of the ideal, a group for each file."""
    left, width, bar, top = 150, 540, 15, 112
    group = bar * len(CHARTED) + 18
    bottom = top + group * len(ratios) - 14
    scale = width / max(row[key] for row in ratios.values() for key in CHARTED)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {bottom + 44}" width="760" role="img" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#1c2128">',
        f'<title>Input bill over the ideal</title><rect width="760" height="{bottom + 44}" rx="6" fill="#fff"/>',
        '<text x="20" y="30" font-size="17" font-weight="600">Input bill, as a multiple of an ideal cache</text>',
        f'<text x="20" y="50" fill="#59636e">Simulated on recorded traffic, at {MODEL.partition(":")[2]} prices, '
        "with sessions kept open. Shorter is better.</text>",
    ]
    for number, (label, colour) in enumerate(CHARTED.values()):
        x = 20 + 140 * number
        parts.append(f'<rect x="{x}" y="67" width="11" height="11" fill="{colour}"/>')
        parts.append(f'<text x="{x + 16}" y="77">{label}</text>')
    for number, (name, row) in enumerate(ratios.items()):
        y = top + group * number
        parts.append(f'<text x="{left - 12}" y="{y + 2 * bar + 10}" text-anchor="end" font-size="13">{name}</text>')
        for key, (_, colour) in CHARTED.items():
            weight = 700 if key in ("adaptive", "trim") else 400
            parts.append(
                f'<rect x="{left}" y="{y}" width="{row[key] * scale:.1f}" height="{bar - 2}" fill="{colour}"/>'
            )
            place = f'x="{left + max(1, row[key]) * scale + 6:.1f}" y="{y + 11}"'
            parts.append(f'<text {place} font-weight="{weight}">{row[key]:.2f}</text>')
            y += bar
    ideal_x = f"{left + scale:.1f}"
    parts += [
        f'<path d="M{ideal_x} {top - 6}V{bottom}" stroke="#1c2128" stroke-dasharray="3 3"/>',
        f'<text x="{ideal_x}" y="{top - 10}" text-anchor="middle">ideal</text>',
        f'<text x="20" y="{bottom + 18}" font-size="10" fill="#59636e">The policies of symloop were developed on these '
        "four files, and the lengths of the timer suit them too.</text>",
        f'<text x="20" y="{bottom + 32}" font-size="10" fill="#59636e">Traces: Entire Inc., Callan Fox (WEKA), '
        "the mini-swe-agent authors, Sierra.</text></svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    main()
