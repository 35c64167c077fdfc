"""Tables for the study and the benchmarks."""


def print_table(header, rows):
    """Print a Markdown table, with aligned columns for a terminal."""
    lines = [list(map(str, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in (lines[0], ["-" * width for width in widths], *lines[1:]):
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    print(flush=True)
