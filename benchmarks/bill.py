"""The input bill on recorded traffic under each strategy: the tables of docs/replay.md and the chart docs/bill.svg.

python -m benchmarks.bill [--traces FOLDER] [--chart FILE] [--spread]
"""

import argparse
import random
import time
from pathlib import Path

from symloop.replay import read_traces, replay

ROOT = Path(__file__).parents[1]
MODEL = "anthropic:claude-sonnet-5-6"
OTHER_MODELS = ("anthropic:claude-sonnet-4-6", "openai:gpt-6.2-sol")
CHARTED = {
    "automatic:5m": ("automatic caching, 5m", "#aab2bb"),
    "automatic:1h": ("automatic caching, 1h", "#6e7781"),
    "closed": ("adaptive, session closed", "#8fbfe8"),
    "adaptive": ("adaptive, session open", "#1f6fbf"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", type=Path, default=ROOT.parent / "shared" / "data" / "traces")
    parser.add_argument("--chart", type=Path, help="where to write the SVG chart")
    parser.add_argument("--spread", action="store_true", help="also replay other models, halves and shuffled orders")
    options = parser.parse_args()

    started = time.process_time()
    files = {path.stem: list(read_traces(path)) for path in sorted(options.traces.glob("*.jsonl"))}
    if not files:
        parser.error(f"there are no .jsonl files in {options.traces}")
    results = {name: replay(traces, MODEL) for name, traces in files.items()}
    seconds = time.process_time() - started

    ratios = {}
    for name, result in results.items():
        ratios[name] = {strategy: result.over_ideal(strategy) for strategy in result.bills}
        ratios[name]["closed"] = adaptive(files[name], closed=True)
    rows = [[name, f"${results[name].ideal_pico / 1e12:.2f}", *row.values()] for name, row in ratios.items()]
    print_table(["Traces", "ideal", *next(iter(ratios.values()))], rows)
    print(f"Reading the files and replaying them under every built-in took {seconds:.0f} s of CPU.\n")
    if options.chart:
        options.chart.write_text(chart(ratios), encoding="utf-8")
    if options.spread:
        print_table(["Traces", "Model", "best fixed", "its bill", "adaptive", "closed"], other_models(files))
        print_table(["Traces", "Part", "best fixed", "its bill", "adaptive", "closed"], other_samples(files))


def adaptive(traces, model=MODEL, closed=False):
    return replay(traces, model, ["adaptive"], closed=closed).over_ideal("adaptive")


def against_best_fixed(traces, model=MODEL):
    result = replay(traces, model)
    best = min(sorted(result.bills.keys() - {"adaptive"}), key=result.over_ideal)
    return [best, result.over_ideal(best), result.over_ideal("adaptive"), adaptive(traces, model, closed=True)]


def other_models(files):
    for model in OTHER_MODELS:
        for name, traces in files.items():
            yield [name, model, *against_best_fixed(traces, model)]


def other_samples(files):
    for name, traces in files.items():
        half = len(traces) // 2
        parts = {"first half": traces[:half], "second half": traces[half:]}
        parts |= {f"shuffle {seed}": random.Random(seed).sample(traces, len(traces)) for seed in (11, 12, 13)}
        for label, part in parts.items():
            yield [name, label, *against_best_fixed(part)]


def print_table(headings, rows):
    print("| " + " | ".join(headings) + " |\n" + "| --- " * len(headings) + "|")
    for row in rows:
        print("| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row) + " |", flush=True)
    print()


def chart(ratios):
    """Bars of what each setting pays above the ideal, a group for each file."""
    left, width, bar, top = 170, 520, 17, 100
    group = bar * len(CHARTED) + 20
    height = top + group * len(ratios) + 14
    widest = max(0.01, *(row[key] - 1 for row in ratios.values() for key in CHARTED))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" width="760" role="img" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#1c2128">',
        f'<title>Input bill above an ideal cache</title><rect width="760" height="{height}" rx="6" fill="#fff"/>',
        '<text x="20" y="30" font-size="17" font-weight="600">Input bill above an ideal cache</text>',
        f'<text x="20" y="50" fill="#59636e">Simulated on recorded traffic, at {MODEL.partition(":")[2]} prices. '
        "Shorter is better.</text>",
    ]
    for number, (label, colour) in enumerate(CHARTED.values()):
        x = 20 + 183 * number
        parts.append(f'<rect x="{x}" y="67" width="11" height="11" fill="{colour}"/>')
        parts.append(f'<text x="{x + 16}" y="77">{label}</text>')
    for number, (name, row) in enumerate(ratios.items()):
        y = top + group * number
        parts.append(f'<text x="{left - 12}" y="{y + 2 * bar + 3}" text-anchor="end" font-size="13">{name}</text>')
        for key, (_, colour) in CHARTED.items():
            length = max(1, (row[key] - 1) / widest * width)
            weight = 700 if key == "adaptive" else 400
            parts.append(f'<rect x="{left}" y="{y}" width="{length:.1f}" height="{bar - 3}" fill="{colour}"/>')
            place = f'x="{left + length + 6:.1f}" y="{y + 11}"'
            parts.append(f'<text {place} font-weight="{weight}">{row[key] - 1:+.0%}</text>')
            y += bar
    parts.append(
        f'<text x="20" y="{height - 12}" font-size="10" fill="#59636e">Traces: Entire Inc., Callan Fox (WEKA), '
        "the mini-swe-agent authors, Sierra.</text></svg>\n"
    )
    return "\n".join(parts)


if __name__ == "__main__":
    main()
