import argparse
import sys
from pathlib import Path

from chores import storage, views
from chores.model import Refused


def parse(argv):
    parser = argparse.ArgumentParser(prog="chores")
    parser.add_argument("--file", type=Path, default=Path("chores.json"))
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("add")
    add.add_argument("title")
    add.add_argument("--priority", type=int, default=0)
    commands.add_parser("done").add_argument("id", type=int)
    commands.add_parser("remove").add_argument("id", type=int)
    commands.add_parser("merge").add_argument("source", type=Path)
    commands.add_parser("list")
    commands.add_parser("export")
    return parser.parse_args(argv)


def run(board, options):
    match options.command:
        case "add":
            print(board.add(options.title, options.priority).id)
        case "done":
            board.finish(options.id)
        case "remove":
            board.remove(options.id)
        case "merge":
            board.merge(storage.load(options.source))
        case "list":
            views.print_list(board)
        case "export":
            views.print_csv(board)


def main(argv):
    options = parse(argv)
    board = storage.load(options.file)
    try:
        run(board, options)
    except Refused as refusal:
        print(f"chores: {refusal}", file=sys.stderr)
        return 1
    storage.save(board, options.file)
    return 0
