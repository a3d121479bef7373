"""Draws a comparison as an SVG bar chart, with a panel for each workload."""

from html import escape

from ferrule.bench.compare.report import FERRULE, Comparison

_PANEL, _LABEL, _BAR, _LINE = 410, 110, 235, 22  # three widths and a height, in pixels


def draw(comparison: Comparison) -> str:
    panel_height = _LINE * (len(comparison.engines) + 2)
    weights = comparison.quantization or "the checkpoint's"
    title = f"{comparison.model}, {weights} weights, {comparison.threads} threads: tokens/s"
    elements = [_text(10, 22, title, 'font-weight="bold"')]
    for index, row in enumerate(comparison.workloads):
        left, top = 10 + index % 2 * _PANEL, 54 + index // 2 * panel_height
        elements.append(_text(left, top, row.name, 'font-weight="bold"'))
        for line, (engine, rate) in enumerate(row.medians.items(), 1):
            y, width = top + line * _LINE, round(_BAR * rate / max(row.medians.values()))
            color = "#c2410c" if engine.startswith(FERRULE) else "#94a3b8"
            elements += [
                _text(left, y, engine),
                f'<rect x="{left + _LABEL}" y="{y - 13}" width="{width}" height="16" '
                f'fill="{color}"/>',
                _text(left + _LABEL + width + 6, y, f"{rate:,.0f}"),
            ]
    height = 34 + -(-len(comparison.workloads) // 2) * panel_height
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _PANEL}" height="{height}" '
        'font-family="sans-serif" font-size="14" fill="#1e293b">\n'
        f'<title>{escape(title)}</title>\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(elements)
        + "\n</svg>\n"
    )


def _text(x: int, y: int, content: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(content)}</text>'
