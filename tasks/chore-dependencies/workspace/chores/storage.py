import json

from chores.board import Board
from chores.model import Chore


def load(path):
    if not path.exists():
        return Board()
    saved = json.loads(path.read_text())
    return Board([Chore(*row) for row in saved["chores"]], saved["last_id"])


def save(board, path):
    rows = [[c.id, c.title, c.priority, c.done] for c in board.chores.values()]
    path.write_text(json.dumps({"last_id": board.last_id, "chores": rows}))
