"""The headline figures as an SVG of bars."""

from collections.abc import Iterator
from contextlib import suppress

from benchmarks.peers import FLOOR, OURS, PEERS, RIVALS
from benchmarks.report import number
from benchmarks.results import Results

_PANELS = (
    ("CPU per step through the OpenAI SDK, ms: Python, then Postgres", "sdk", ("cpu_ms", "postgres_ms")),
    ("CPU per step of 300 through it, ms: Python, then Postgres", "sdk_long", ("cpu_ms", "postgres_ms")),
    (
        "CPU per step on a fake model, ms: Python, then Postgres",
        "serial",
        ("step.cpu_ms", "step.postgres_ms"),
    ),
    ("CPU per chat turn, ms: Python, then Postgres", "serial", ("turn.cpu_ms", "turn.postgres_ms")),
    ("Steps a second in 200 sessions (more is better)", "concurrent", ("steps_per_second",)),
    ("Bytes stored per 1 KB step", "serial", ("step.stored_bytes",)),
)
_SHOWN = (OURS, *RIVALS, FLOOR)
_WIDTH, _LABEL, _BAR, _ROW = 460, 175, 190, 24
_HEIGHT = 48 + _ROW * len(_SHOWN)
_OUR_SHADES, _OTHER_SHADES = ("#0b6bcb", "#8fc0f0"), ("#6b7480", "#c6ccd3")


def _panel(results: Results, title: str, section: str, figures: tuple[str, ...]) -> Iterator[str]:
    peers = [peer for peer in _SHOWN if peer in results.subjects(section)]
    bars = {peer: [results.median(section, peer, figure) for figure in figures] for peer in peers}
    scale = _BAR / max(map(sum, bars.values()))
    yield f'<text x="12" y="24" font-weight="bold">{title}</text>'
    for row, (peer, values) in enumerate(bars.items()):
        x, y = _LABEL, 38 + row * _ROW
        yield f'<text x="{x - 8}" y="{y + 13}" text-anchor="end">{PEERS[peer].title}</text>'
        for value, shade in zip(values, _OUR_SHADES if peer == OURS else _OTHER_SHADES, strict=False):
            yield f'<rect x="{x:.1f}" y="{y}" width="{value * scale:.1f}" height="17" fill="{shade}"/>'
            x += value * scale
        yield f'<text x="{x + 6:.1f}" y="{y + 13}">{" + ".join(map(number, values))}</text>'


def chart(results: Results) -> str:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _WIDTH} {len(_PANELS) // 2 * _HEIGHT}" role="img" '
        'font-family="sans-serif" font-size="12.5" fill="#1c2128">',
        "<title>helix-dbos beside the durable peers and the floor</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, panel in enumerate(_PANELS):
        place = f"{index % 2 * _WIDTH} {index // 2 * _HEIGHT}"
        with suppress(KeyError):
            lines += [f'<g transform="translate({place})">', *_panel(results, *panel), "</g>"]
    return "\n".join([*lines, "</svg>\n"])
