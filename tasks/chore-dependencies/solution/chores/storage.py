import json

from chores.board import Board
from chores.model import Chore


def load(path):
    if not path.exists():
        return Board()
    saved = json.loads(path.read_text())
    chores = [Chore(*row[:4], set(*row[4:])) for row in saved["chores"]]
    return Board(chores, saved["last_id"])


def save(board, path):
    rows = [[c.id, c.title, c.priority, c.done, sorted(c.after)] for c in board.chores.values()]
    path.write_text(json.dumps({"last_id": board.last_id, "chores": rows}))
