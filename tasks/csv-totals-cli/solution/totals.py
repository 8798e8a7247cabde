"""Sum one column of the CSV on standard input, grouped by another."""

import argparse
import csv
import sys
from collections import defaultdict
from decimal import ROUND_HALF_UP, Decimal, InvalidOperation


def parse_amount(text: str) -> Decimal:
    try:
        amount = Decimal(text or 0)
    except InvalidOperation:
        sys.exit(f"not a number: {text!r}")
    if not amount.is_finite():
        sys.exit(f"not a finite number: {text!r}")
    return amount


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top", type=int, metavar="N")
    parser.add_argument("key")
    parser.add_argument("value")
    args = parser.parse_args()

    reader = csv.DictReader(sys.stdin)
    for column in (args.key, args.value):
        if column not in (reader.fieldnames or []):
            parser.error(f"no column named {column!r}")

    totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    for row in reader:
        totals[row[args.key]] += parse_amount(row[args.value])

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([args.key, args.value])
    for key in sorted(totals, key=lambda key: (-totals[key], key))[: args.top]:
        writer.writerow([key, totals[key].quantize(Decimal("0.01"), ROUND_HALF_UP)])


if __name__ == "__main__":
    main()
